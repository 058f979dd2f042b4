"""`celery inspect safeguards`: one worker's view."""

from collections import Counter, defaultdict
from threading import enumerate as running_threads
from typing import Any

from celery.signals import worker_init
from celery.worker.control import inspect_command

from celery_safeguards import conf, signals
from celery_safeguards.utils import log
from celery_safeguards.utils.text import printable
from celery_safeguards.worker.bootstep import SafeguardsStep

MOST_NAMES = 200
THREAD_PREFIX = "safeguards "

# What happens in a worker's main process. The other events happen in its pool too.
_EVENTS = {
    signals.parked: "parked",
    signals.requeued: "requeued",
    signals.relayed: "relayed",
    signals.given_up: "given_up",
}
_counts: dict[str, Counter[str]] = defaultdict(Counter)


@worker_init.connect  # type: ignore[untyped-decorator]
def _start_counting(**_: Any) -> None:
    for event in _EVENTS:
        event.connect(_count)


def _count(signal: signals.Event, sender: str, **_: Any) -> None:
    name, counts = printable(sender), _counts[_EVENTS[signal]]
    counts[name if name in counts or len(counts) < MOST_NAMES else "(other)"] += 1


@inspect_command()  # type: ignore[untyped-decorator]
def safeguards(state: Any, **_: Any) -> dict[str, Any]:
    """What the safeguards see and have done."""
    # This runs on the consumer's loop, where a query could freeze the worker.
    consumer, settings = state.consumer, conf.settings()
    threads = [thread.name for thread in running_threads()]
    return {
        "enabled": any(isinstance(step, SafeguardsStep) for step in consumer.steps),
        "namespace": conf.namespace(consumer.app),
        "queues": sorted(queue.name for queue in consumer.task_consumer.queues),
        "threads": sorted(
            name.removeprefix(THREAD_PREFIX) for name in threads if name.startswith(THREAD_PREFIX)
        ),
        "since_start": {name: dict(_counts[name]) for name in _EVENTS.values()},
        "warnings": log.conditions(),
        "settings": {
            name.upper(): sorted(value) if isinstance(value, frozenset) else value
            for name, value in vars(settings).items()
        },
    }
