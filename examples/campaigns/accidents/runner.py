"""Playing a scene in a process, a database and a broker of its own, and leaving none behind."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

ALL_SAFEGUARDS = ("commit", "cutoff", "deploy")


class Outcome(NamedTuple):
    sent: int
    lost: int
    twice: int


def play(scene: str, safeguards: Collection[str]) -> Outcome:
    # These could name somebody's real servers.
    foreign = ("CAMPAIGNS_", "CELERY_")
    with TemporaryDirectory(prefix="campaigns-demo-") as directory:
        director = subprocess.Popen(
            [sys.executable, "-m", "accidents", scene],
            cwd=Path(__file__).parent.parent,
            env={
                **{name: text for name, text in os.environ.items() if not name.startswith(foreign)},
                "CAMPAIGNS_DATA_DIR": directory,
                "TMPDIR": directory,  # A killed worker leaves a file there.
                "CAMPAIGNS_SAFEGUARDS": " ".join(safeguards),
                "DJANGO_SETTINGS_MODULE": "accidents.settings",
            },
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            printed = director.communicate()[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(director.pid, signal.SIGKILL)
            director.wait()
    if director.returncode:
        raise SystemExit(f"The scene {scene} could not be played to its end.")
    return Outcome(**json.loads(printed))
