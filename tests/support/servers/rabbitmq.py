import base64
import contextlib
import http.client
import json
import os
from typing import Any

from tests.support.ports import is_listening
from tests.support.servers.base import Server

CONFIGURATION = """\
listeners.tcp.1 = {host}:{port}
management.tcp.ip = {host}
management.tcp.port = {management_port}
distribution.listener.interface = {host}
log.console = true
log.file = false
"""

ERLANG_FLAGS = [
    "+S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none",  # No busy-waiting on a small machine.
    "-start_epmd false",
    "-kernel inet_dist_use_interface {127,0,0,1}",
]


class RabbitMQ(Server):
    """One node with a port mapper of its own, and the management API for virtual hosts."""

    program = "rabbitmq-server"
    debian_package = "rabbitmq-server"
    conda_package = "rabbitmq-server"

    def __init__(self) -> None:
        super().__init__()
        self.management_port = self._reserve_port()
        self._distribution_port = self._reserve_port()
        self._epmd_port = self._reserve_port()

    @property
    def url(self) -> str:
        return self.url_at(self.port)

    def url_at(self, port: int) -> str:
        """Through a proxy on this port."""
        return f"amqp://guest:guest@{self.host}:{port}//"

    def create_vhost(self, name: str) -> None:
        self.api("PUT", f"vhosts/{name}")
        self.api("PUT", f"permissions/{name}/guest", configure=".*", write=".*", read=".*")

    def drop_vhost(self, name: str) -> None:
        self.api("DELETE", f"vhosts/{name}")

    def api(self, method: str, path: str, **body: Any) -> Any:
        """Call the management API."""
        headers = {
            "Authorization": "Basic " + base64.b64encode(b"guest:guest").decode(),
            "Content-Type": "application/json",
        }
        connection = http.client.HTTPConnection(self.host, self.management_port, timeout=60)
        with contextlib.closing(connection):
            connection.request(method, f"/api/{path}", json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            content = response.read()
        if response.status >= 400:
            raise RuntimeError(f"{method} {path}: {response.status} {content!r}")
        return json.loads(content) if content else None

    def _initialize(self) -> None:
        (self.directory / "enabled_plugins").write_text("[rabbitmq_management].\n")
        (self.directory / "rabbitmq.conf").write_text(
            CONFIGURATION.format(
                host=self.host, port=self.port, management_port=self.management_port
            )
        )
        epmd = self._new_process("epmd")
        epmd.start()
        epmd.wait_until_ready(lambda: is_listening(self._epmd_port))

    def _environment(self) -> dict[str, str]:
        return {
            # Each build needs its own Erlang, which is beside its port mapper.
            "PATH": os.pathsep.join([str(self._locate("epmd").parent), *os.get_exec_path()]),
            "ERL_EPMD_ADDRESS": self.host,
            "ERL_EPMD_PORT": str(self._epmd_port),
            # RabbitMQ runs a helper `erl` at start, which must stay on loopback too.
            "ERL_FLAGS": " ".join(ERLANG_FLAGS),
            "RABBITMQ_ADVANCED_CONFIG_FILE": f"{self.directory}/advanced.config",
            "RABBITMQ_CONF_ENV_FILE": f"{self.directory}/rabbitmq-env.conf",
            "RABBITMQ_CONFIG_FILE": f"{self.directory}/rabbitmq.conf",
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{self.directory}/enabled_plugins",
            "RABBITMQ_LOG_BASE": f"{self.directory}/log",
            "RABBITMQ_MNESIA_BASE": f"{self.directory}/data",
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
        }

    def _is_ready(self) -> bool:
        return is_listening(self.management_port) and is_listening(self.port)
