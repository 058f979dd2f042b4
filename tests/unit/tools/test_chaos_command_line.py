from collections import Counter

import pytest

from tools.chaos import __main__ as command
from tools.chaos.run import Report
from tools.chaos.verdict import Verdict, Violation


@pytest.mark.parametrize(
    ("mode", "lost", "code"), [("once", 0, 0), ("once", 1, 1), ("stock", 0, 1), ("stock", 1, 0)]
)
def test_a_loss_fails_the_run_and_on_stock_celery_no_loss_does(
    monkeypatch, tmp_path, mode, lost, code
):
    verdict = Verdict({Violation.LOST: ["a call"]} if lost else {})
    monkeypatch.setattr(command, "run", lambda *_: Report(verdict, Counter(), Counter()))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    assert command.main(["--mode", mode]) == code
    assert len(list(tmp_path.iterdir())) == code  # The logs stay after a failure.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--tasks=0"], "at least 1"), (["--rounds=5", "--faults=1"], "takes the place of")],
)
def test_bad_options_are_refused(capsys, arguments, message):
    with pytest.raises(SystemExit):
        command.main(arguments)

    assert message in capsys.readouterr().err
