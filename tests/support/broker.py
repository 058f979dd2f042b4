"""A deployment's own space on a broker, and its result backend."""

import contextlib
import uuid
from pathlib import Path
from typing import Any

from tests.support.options import Options
from tests.support.ports import HOST
from tests.support.proxy import Proxy
from tests.support.servers import SQS, RabbitMQ, Redis, Server, SharedServers

KINDS = ["redis", "rabbitmq", "quorum", "sqs", "sqlite"]


class Broker:
    """Redis is the deployment's own. As broker and backend it is one server, behind one proxy."""

    def __init__(
        self,
        options: Options,
        servers: SharedServers,
        directory: Path,
        cleanup: contextlib.ExitStack,
    ) -> None:
        if options.broker not in KINDS:
            raise ValueError(f"Unknown broker {options.broker!r}: choose from {KINDS}")
        self._options = options
        self._directory = directory
        self.space = f"test{uuid.uuid4().hex[:12]}"
        self.server: Server | None = None
        self.redis: Redis | None = None
        self.proxy: Proxy | None = None
        if "redis" in (options.broker, options.result_backend):
            self.redis = cleanup.enter_context(Redis(append_only=options.append_only))
        if options.broker == "redis":
            self.server = self.redis
        elif options.broker == "sqs":
            self.server = servers.get(SQS)
        elif options.broker in ("rabbitmq", "quorum"):
            self.server = servers.get(RabbitMQ)
            self.server.create_vhost(self.space)
            cleanup.callback(self._drop_vhost)
        if "broker" in options.proxied:
            self.proxy = cleanup.enter_context(contextlib.closing(Proxy(self.server.port)))

    def settings(self, *, direct: bool = False) -> dict[str, Any]:
        """Celery's settings for the broker and the backend. `direct` bypasses the proxy."""
        entrance = self.proxy if self.proxy and not direct else self.server
        address = f"{HOST}:{entrance.port}" if entrance else None
        return {**self._broker_settings(address), "result_backend": self._backend_url(address)}

    def _broker_settings(self, address: str | None) -> dict[str, Any]:
        amqp_url = f"amqp://guest:guest@{address}/{self.space}"
        return {
            "redis": {"broker_url": f"redis://{address}/0"},
            "rabbitmq": {"broker_url": amqp_url},
            "quorum": {
                "broker_url": amqp_url,
                "broker_transport_options": {"confirm_publish": True},
                "task_default_queue_type": "quorum",
                "task_create_missing_queue_type": "quorum",
            },
            "sqs": {
                "broker_url": f"sqs://testing:testing@{address}",
                "broker_transport_options": {
                    "is_secure": False,
                    "polling_interval": 0.05,
                    "queue_name_prefix": f"{self.space}-",
                    "region": "us-east-1",
                    "wait_time_seconds": 1,
                },
            },
            "sqlite": {
                "broker_url": f"sqla+sqlite:///{self._directory}/broker.sqlite3",
                "broker_transport_options": {"connect_args": {"timeout": 30}},
            },
        }[self._options.broker]

    def _backend_url(self, broker_address: str | None) -> str | None:
        if self._options.result_backend == "redis":
            return f"redis://{broker_address}/0" if self.server is self.redis else self.redis.url
        return {
            "sqlite": f"db+sqlite:///{self._directory}/results.sqlite3",
            "rpc": "rpc://",
            None: None,
        }[self._options.result_backend]

    def _drop_vhost(self) -> None:
        if self.server.running:
            self.server.drop_vhost(self.space)
