from tests.support.servers.base import Server
from tests.support.servers.postgres import Postgres

CONFIGURATION = """\
[databases]
* = host={postgres.host} port={postgres.port} user={postgres.user}

[pgbouncer]
listen_addr = {self.host}
listen_port = {self.port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
max_client_conn = 500
server_login_retry = 1
; Rotating the server connections exposes any reliance on session state.
server_round_robin = 1
"""


class PgBouncer(Server):
    """Pools every database of `postgres`, in transaction mode."""

    program = "pgbouncer"
    debian_package = "pgbouncer"
    conda_package = "pgbouncer"
    refuses_root = True

    def __init__(self, postgres: Postgres) -> None:
        super().__init__()
        self.postgres = postgres

    def _initialize(self) -> None:
        path = self.directory / "pgbouncer.ini"
        path.write_text(CONFIGURATION.format(self=self, postgres=self.postgres))
        path.chmod(0o644)

    def _arguments(self) -> list[object]:
        return ["pgbouncer.ini"]
