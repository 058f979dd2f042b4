"""How long tasks spend queued, and which have errored lately.

Each figure comes from a short stretch of an index, so old ended rows cost nothing.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import median

from celery_safeguards.db.rows import State, queues_with
from celery_safeguards.operations import queries
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.timestamps import SECOND, span

#: Seconds.
LATELY = 300
#: Of each queue, how many tasks go into the median.
MAX_SAMPLES = 200


@dataclass(frozen=True)
class Flow:
    #: In seconds, by queue.
    oldest_queued: dict[str, float]
    median_queued: dict[str, float]
    #: By task and queue.
    errored: Counter[tuple[str, str]]


def read_flow(storage: Storage) -> Flow:
    namespace, left = storage.namespace, storage.left_origins
    oldest: dict[str, float] = {}
    waits: dict[str, list[int]] = defaultdict(list)
    errored: Counter[tuple[str, str]] = Counter()
    for database in storage.databases.values():
        run, now = database.run, database.clock()
        since = now - span(LATELY)
        for queue in run(queues_with, namespace, State.QUEUED):
            if sent_at := run(queries.queued_since, namespace, queue, left):
                oldest[queue] = max((now - sent_at) / SECOND, oldest.get(queue, 0))
        for queue in run(queues_with, namespace, State.SUCCEEDED):
            waits[queue] += run(queries.times_queued, namespace, queue, (since, now), MAX_SAMPLES)
        for queue in run(queues_with, namespace, State.ERRORED):
            for task, count in run(queries.errored_since, namespace, queue, since).items():
                errored[task, queue] += count
    medians = {queue: max(median(each), 0) / SECOND for queue, each in waits.items() if each}
    return Flow(oldest, medians, errored)
