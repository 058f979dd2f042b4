import json
from collections import Counter
from uuid import uuid4

from django.db import transaction

from tests.integration.tracking import tasks
from tests.support.waiting import wait_until

TABLE = "celery_safeguards_message"
DUPLICATE = "another copy of it has started"
HASTY = [tasks, "tests.integration.tracking.hasty"]


def send(site, name, *values, producer=None, **options):
    """One call for each value, in one transaction. Returns their ids."""

    def call(name, values, options):
        with transaction.atomic():
            return [getattr(tasks, name).apply_async([v], **options).id for v in values]

    return (producer or site.producer).run(call, name, values, options)


def states(site, alias="default"):
    """The count of rows in each state that users see."""
    found = site.database.execute(f"SELECT state FROM {TABLE} WHERE state <> 'passed'", alias)
    return Counter(state for (state,) in found)


def wait_for_states(site, *, timeout=30, alias="default", **expected):
    __tracebackhide__ = True
    wait_until(
        lambda: states(site, alias) == expected,
        f"rows {expected}",
        timeout=timeout,
        show=lambda: site.database.execute(
            f"SELECT task, state, worker, reason FROM {TABLE}", alias
        )[:30],
    )


def column(site, name, task_id):
    statement = f"SELECT {name} FROM {TABLE} WHERE task_id = '{task_id}' AND state <> 'passed'"
    [(value,)] = site.database.execute(statement)
    return value


def wait_until_held(site, count):
    held = f"SELECT COUNT(*) FROM {TABLE} WHERE state = 'queued' AND worker > 0"
    wait_until(lambda: site.database.execute(held) == [(count,)], f"{count} rows to be held")


def wait_until_observed(site, kind):
    """That a queue is "served" by our workers, or "shared" with others."""
    seen = f"SELECT 1 FROM celery_safeguards_observation WHERE kind = '{kind}'"
    wait_until(lambda: site.database.execute(seen), f"a queue to be {kind}")


def on_another_host(site):
    """Options for a worker whose lock file no other can see."""
    folder = site.directory / uuid4().hex
    folder.mkdir()
    return {"env": {"TMPDIR": str(folder)}}


def entries(site, queue="celery"):
    """Those of a Redis list, the oldest first."""
    with site.broker.redis.client() as redis:
        return [json.loads(entry) for entry in reversed(redis.lrange(queue, 0, -1))]


def redeliver(site, entry, queue="celery"):
    """As Redis's visibility timeout does."""
    entry["headers"]["redelivered"] = entry["properties"]["delivery_info"]["redelivered"] = True
    entry["properties"]["delivery_tag"] = str(uuid4())
    with site.broker.redis.client() as redis:
        redis.lpush(queue, json.dumps(entry))


def drain(site, queue="celery"):
    """Wait until a worker of one process has dealt with all that is queued now."""
    site.client.wait_for_state(site.client.send_task("note", queue=queue), "SUCCESS")


def started(site):
    return site.ledger.values("started")
