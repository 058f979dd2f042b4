"""The `celery_safeguards` logger, and the signal receivers that write to it."""

import logging
from datetime import datetime
from shlex import quote
from time import monotonic
from traceback import extract_tb

from django.dispatch import receiver

from celery_safeguards import signals
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import END_OF_TIME, from_datetime

logger = logging.getLogger("celery_safeguards")

REPEAT_AFTER = 600
MAX_TOPICS = 10_000
MAX_CONDITIONS_SHOWN = 20
_said: dict[object, tuple[float, str]] = {}


def once(level: int, topic: object, template: str, *args: object) -> None:
    """Log a lasting condition when it is first seen, and then every ten minutes."""
    if (said := _said.get(topic)) and monotonic() - said[0] < REPEAT_AFTER:
        return
    if len(_said) >= MAX_TOPICS:
        _said.clear()
    _said[topic] = monotonic(), template % args if args else template
    logger.log(level, template, *args)


def unexpected(what: str, error: BaseException) -> None:
    """Log an error of ours in `what`, once in ten minutes for each line that raises one.

    It shows the frames and the error's type. The error's text may quote a task's arguments.
    """
    frames = extract_tb(error.__traceback__)
    place = (what, *((frame.filename, frame.lineno) for frame in frames[-1:]))
    template = "Unexpected %s in %s.\nTraceback (most recent call last):\n%s"
    once(logging.ERROR, place, template, type(error).__name__, what, "".join(frames.format()))


def resolved(topic: object) -> bool:
    """Note that a condition has passed. True if it had been logged."""
    return _said.pop(topic, None) is not None


def conditions() -> list[str]:
    """What `once` has logged in the last ten minutes and is not resolved, the latest first."""
    recent = [said for said in _said.copy().values() if monotonic() - said[0] < REPEAT_AFTER]
    return [text for _, text in sorted(recent, reverse=True)[:MAX_CONDITIONS_SHOWN]]


def label(task: str, task_id: str) -> str:
    return f"{printable(task)}[{printable(str(task_id))}]"


def will_retry(task: str, reason: str) -> None:
    template = "A %s task %s. It will be tried again."
    once(logging.WARNING, (task, reason), template, printable(task), reason)


@receiver(signals.parked)
def _parked(sender: str, queue: str, reason: str, **_: object) -> None:
    once(
        logging.WARNING,
        (sender, queue, reason),
        "Keeping %s tasks from queue %s until a worker can run them: %s.",
        *map(printable, (sender, queue, reason)),
    )


@receiver(signals.given_up)
def _given_up(sender: str, task_id: str, reason: str, **_: object) -> None:
    logger.error(
        "Gave up on task %s: %s. Its row stays: once that is fixed, "
        "run `manage.py safeguards replay %s`.",
        label(sender, task_id),
        printable(reason, 1000),
        quote(printable(str(task_id))),
    )


@receiver(signals.skipped)
def _skipped(sender: str, task_id: str, reason: str, **_: object) -> None:
    logger.warning("Skipped task %s: %s.", label(sender, task_id), printable(reason, 2000))


@receiver(signals.revoked)
def _revoked(scope: str, cutoff: datetime, **_: object) -> None:
    if from_datetime(cutoff) == END_OF_TIME:
        logger.info("Revoked the tasks of scope %r forever.", scope)
    else:
        logger.info("Revoked the tasks of scope %r created before %s.", scope, cutoff.isoformat())


@receiver(signals.paused)
def _paused(scope: str, **_: object) -> None:
    logger.info("Paused scope %r.", scope)


@receiver(signals.resumed)
def _resumed(scope: str, **_: object) -> None:
    logger.info("Resumed scope %r.", scope)


@receiver(signals.suspended)
def _suspended(sender: str, task_id: str, reason: str, **_: object) -> None:
    logger.info("Task %s waits for a resume: %s.", label(sender, task_id), reason)
