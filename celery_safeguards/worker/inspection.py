"""What `celery inspect safeguards` reports: one worker's view."""

from collections import Counter, defaultdict
from threading import enumerate as running_threads

from celery_safeguards import conf, signals
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import Consumer
from celery_safeguards.utils.text import printable

MAX_NAMES = 200
THREAD_PREFIX = "safeguards "

# What happens in a worker's main process. The other events happen in its pool too.
_EVENTS = {
    signals.parked: "parked",
    signals.requeued: "requeued",
    signals.relayed: "relayed",
    signals.given_up: "given_up",
}
_counts: dict[str, Counter[str]] = defaultdict(Counter)


def start_counting() -> None:
    for event in _EVENTS:
        event.connect(_count)


def _count(signal: signals.Event, sender: str, **_: object) -> None:
    name, counts = printable(sender), _counts[_EVENTS[signal]]
    counts[name if name in counts or len(counts) < MAX_NAMES else "(other)"] += 1


def report(consumer: Consumer) -> dict[str, object]:
    """From memory alone: this runs on the consumer's loop, which a query could freeze."""
    threads = [thread.name for thread in running_threads()]
    return {
        "namespace": conf.namespace(consumer.app),
        "queues": sorted(queue.name for queue in consumer.task_consumer.queues),
        "threads": sorted(
            name.removeprefix(THREAD_PREFIX) for name in threads if name.startswith(THREAD_PREFIX)
        ),
        "since_start": {name: dict(_counts[name]) for name in _EVENTS.values()},
        "warnings": log.conditions(),
        "settings": {
            name.upper(): sorted(value) if isinstance(value, frozenset) else value
            for name, value in vars(conf.settings()).items()
        },
    }
