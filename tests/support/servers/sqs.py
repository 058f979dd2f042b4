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
        return ["-m", "moto.server", "--host", self.host, "--port", self.port]

    def _environment(self) -> dict[str, str]:
        return DUMMY_AWS_ENVIRONMENT
