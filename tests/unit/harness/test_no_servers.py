import subprocess
import sys

import pytest

from tests.support.environment import child_environment
from tests.support.servers import Redis

ADVICE = "move it to tests/integration"


def refusal():
    try:
        Redis().close()
    except RuntimeError as error:
        return str(error)
    return ""


AT_IMPORT = refusal()


@pytest.fixture(scope="session")
def in_a_fixture():
    return refusal()


def test_a_unit_test_cannot_make_a_server(in_a_fixture):
    assert ADVICE in AT_IMPORT
    assert ADVICE in in_a_fixture
    assert ADVICE in refusal()


def test_nor_can_its_child_process():
    command = [sys.executable, "-c", "from tests.support.servers import Redis; Redis()"]

    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)

    assert ADVICE in done.stderr


def test_nor_can_it_have_a_site(request):
    with pytest.raises(RuntimeError, match=ADVICE):
        request.getfixturevalue("site")
