import pytest

from tests.support.servers import Postgres


@pytest.mark.postgres
def test_they_pass_on_postgresql(manage_example, servers):
    postgres = servers.get(Postgres)
    url = f"postgresql://{postgres.user}@{postgres.host}:{postgres.port}/campaigns"

    assert "Ran 8 tests" in manage_example("test", "--no-input", CAMPAIGNS_DATABASE_URL=url)
