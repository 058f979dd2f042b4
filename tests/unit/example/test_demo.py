import importlib
import sys

import pytest


@pytest.mark.parametrize("counts", [(19, 1, 0), (20, 0, 1)], ids=["lost", "twice"])
def test_the_demo_fails_if_a_safeguarded_run_does(example, monkeypatch, capsys, counts):
    script = importlib.import_module("demo")
    monkeypatch.setattr(script, "play", lambda scene, safeguards: script.Outcome(*counts))
    monkeypatch.setattr(sys, "argv", ["demo.py"])

    assert script.main() == 1
    assert "FAILED" in capsys.readouterr().out
