from collections.abc import Callable
from functools import partial

from django.db import transaction
from relier import rl_task

from tools.benchmarks.project import starts

noted = rl_task(name="relier.noted")(starts.note)
hanging = rl_task(name="relier.hanging")(starts.note_and_hang)


@rl_task(name="relier.noted_async")
async def noted_async(serial: int) -> None:
    starts.note(serial)


def _on_commit(task) -> Callable[[int], None]:
    """It knows nothing of transactions."""
    return lambda serial: transaction.on_commit(partial(task.push, serial))


SENDERS = {
    "noted": _on_commit(noted),
    "noted_async": _on_commit(noted_async),
    "hanging": _on_commit(hanging),
}


def unfinished() -> int:
    return 0
