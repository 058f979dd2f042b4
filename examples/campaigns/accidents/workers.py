"""Real worker processes, started at the moment that an accident needs them."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from uuid import uuid4

from django.conf import settings

from accidents.witness import leave_mark

PATIENCE = 90


class Worker:
    def __init__(self, *queues: str, release: str = "new") -> None:
        self.queues = queues
        command = [sys.executable, "-m", "celery", "--app=mysite", "worker", "--pool=solo"]
        with (settings.DATA_DIR / "workers.log").open("a") as log:
            self.process = subprocess.Popen(
                [*command, f"--queues={','.join(queues)}", f"--hostname={uuid4().hex}@demo"],
                env={**os.environ, "CAMPAIGNS_RELEASE": release},
                stdout=log,
                stderr=log,
            )

    def catch_up(self) -> None:
        """Wait until the worker has dealt with all that is on its queues now, one after another."""
        for queue in self.queues:
            mark = settings.DATA_DIR / uuid4().hex
            leave_mark.apply_async([mark.name], queue=queue)
            self.wait_until(mark.exists)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                log = (settings.DATA_DIR / "workers.log").read_text()
                raise SystemExit(f"The worker on {self.queues} is dead or stuck:\n{log}")
            time.sleep(0.02)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(PATIENCE)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
