import pytest

beside_stock = pytest.mark.parametrize("plugin", [False, True], ids=["stock", "ours"])


def sessions(site):
    """How many connections the site's database has."""
    statement = (
        "SELECT COUNT(*) FROM pg_stat_activity "
        f"WHERE datname = '{site.database.names['default']}' AND backend_type = 'client backend'"
    )
    return site.database.server.execute(statement)[0][0]


def logins(site):
    """How many it has had. Each is counted when it closes, at the latest."""
    name = site.database.names["default"]
    statement = f"SELECT sessions FROM pg_stat_database WHERE datname = '{name}'"
    return site.database.server.execute(statement)[0][0]


def set_default(site, setting, value):
    name = site.database.names["default"]
    site.database.server.execute(f"ALTER DATABASE {name} SET {setting} = {value}")
