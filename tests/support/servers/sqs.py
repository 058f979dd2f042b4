import sys
from importlib.util import find_spec
from pathlib import Path

from tests.support.servers.base import Server

# With these, boto never looks for real credentials.
DUMMY_AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}

# moto polls with no lock, so two workers can be handed the same message at once.
SERVE = """
from moto.server import main
from moto.sqs.models import SQSBackend

def receive_in_turn(self, name, *args, receive=SQSBackend.receive_message, **kwargs):
    with self.get_queue(name)._messages_lock:
        return receive(self, name, *args, **kwargs)

SQSBackend.receive_message = receive_in_turn
main()
"""


class SQS(Server):
    """moto's imitation of SQS. It keeps nothing across a restart."""

    program = "moto"

    @classmethod
    def is_installed(cls) -> bool:
        return find_spec("moto") is not None

    @classmethod
    def how_to_install(cls) -> str:
        return "moto is not installed: `pip install 'moto[server]'`"

    def _locate(self, program: str) -> Path:
        return Path(sys.executable)

    def _arguments(self) -> list[object]:
        return ["-c", SERVE, "--host", self.host, "--port", self.port]

    def _environment(self) -> dict[str, str]:
        return DUMMY_AWS_ENVIRONMENT
