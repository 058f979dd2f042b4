"""Private servers on free loopback ports. `with Postgres(durable=True) as postgres:` runs one."""

from tests.support.servers.base import Server, ServerMissing
from tests.support.servers.mariadb import MariaDB
from tests.support.servers.pgbouncer import PgBouncer
from tests.support.servers.postgres import Postgres
from tests.support.servers.rabbitmq import RabbitMQ
from tests.support.servers.redis import Redis
from tests.support.servers.shared import SharedServers
from tests.support.servers.sqs import SQS

__all__ = [
    "SQS",
    "MariaDB",
    "PgBouncer",
    "Postgres",
    "RabbitMQ",
    "Redis",
    "Server",
    "ServerMissing",
    "SharedServers",
]
