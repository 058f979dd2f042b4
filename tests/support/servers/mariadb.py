import getpass
from typing import Any

from tests.support.servers.base import Server
from tests.support.servers.programs import CONDA_PREFIXES, find_program

ORACLES = CONDA_PREFIXES / "mysql-server" / "bin" / "mysqld"
IS_ORACLES = ORACLES.exists()


class MariaDB(Server):
    """`durable` keeps InnoDB's default flush at each commit.

    If conda-forge's `mysql-server` is among the private servers, that runs in its place.
    """

    program = "mysqld" if IS_ORACLES else "mariadbd"
    debian_package = "mariadb-server"
    conda_package = "mysql-server"  # conda-forge's `mariadb` is only a driver.
    user = "root"

    def __init__(self, *, durable: bool = False) -> None:
        super().__init__()
        self._options = [
            "--no-defaults",
            f"--datadir={self.directory}/data",
            f"--tmpdir={self.directory}",
            f"--user={getpass.getuser()}",
            "--loose-innodb-log-file-size=32M",  # MySQL 9 no longer has it.
            *([] if durable else ["--innodb-flush-log-at-trx-commit=2", "--loose-debug-no-sync"]),
            *(["--mysqlx=OFF", "--skip-log-bin"] if IS_ORACLES else []),
        ]

    @classmethod
    def is_installed(cls) -> bool:
        # Not `IS_ORACLES`: the installer asks again after it has added that.
        return ORACLES.exists() or find_program("mariadbd") is not None

    def execute(self, sql: str, database: str | None = None) -> list[tuple[Any, ...]]:
        with self._connect(database) as connection, connection.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall())

    def create_database(self, name: str, template: str | None = None) -> None:
        self.execute(f"CREATE DATABASE `{name}` CHARACTER SET utf8mb4")
        if template is None:
            return
        with self._connect(name) as connection, connection.cursor() as cursor:
            cursor.execute("SET foreign_key_checks = 0")
            for (table,) in self.execute("SHOW TABLES", template):
                cursor.execute(f"SHOW CREATE TABLE `{template}`.`{table}`")
                cursor.execute(cursor.fetchone()[1])
                cursor.execute(f"INSERT INTO `{table}` SELECT * FROM `{template}`.`{table}`")

    def drop_database(self, name: str) -> None:
        self.execute(f"DROP DATABASE `{name}`")

    def _connect(self, database: str | None):
        import pymysql

        return pymysql.connect(
            host=self.host,
            port=self.port,
            user=self.user,
            database=database,
            autocommit=True,
            ssl_disabled=True,
        )

    def _initialize(self) -> None:
        if IS_ORACLES:
            self._run("mysqld", *self._options, "--initialize-insecure")
        else:
            options = ["--auth-root-authentication-method=normal", "--skip-test-db"]
            self._run("mariadb-install-db", *self._options, *options)

    def _arguments(self) -> list[object]:
        return [
            *self._options,
            f"--bind-address={self.host}",
            f"--port={self.port}",
            f"--socket={self.directory}/socket",
            "--max-allowed-packet=64M",
        ]

    def _is_ready(self) -> bool:
        import pymysql

        try:
            return bool(self.execute("SELECT 1"))
        except pymysql.OperationalError:
            return False
