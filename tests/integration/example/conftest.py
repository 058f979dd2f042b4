import pytest

from tests.support.environment import ROOT


@pytest.fixture
def example(monkeypatch):
    """The example's directory, with its modules importable."""
    directory = ROOT / "examples" / "campaigns"
    monkeypatch.syspath_prepend(directory)
    return directory
