"""`python -m tools.benchmarks.operations`: the admin's pages and each command, on a large table.

The table is on a private PostgreSQL with its default settings, vacuumed and analyzed. Commands run
through `call_command` and pages through Django's test client, in a process that is already up, so
the figures leave out the start of Python and Django. Each is the median of its rounds.

There are two tables: "stored" is a backlog as release 0.1 wrote it, and "scopes" has tracked tasks,
of which nine tenths have ended. `--tables admin` times the admin's pages on the second.
"""

import argparse
import os
import statistics
import tempfile
from contextlib import ExitStack
from hashlib import md5
from itertools import product
from pathlib import Path
from time import perf_counter
from uuid import UUID

from celery import current_app
from django.contrib.auth import get_user_model
from django.db import connection, connections
from django.test import Client

from celery_safeguards import metrics, pause, pending, resume
from celery_safeguards.db import scope_index
from celery_safeguards.relay.ownership import Environment
from tests.support.deployment import Deployment
from tests.support.environment import isolate_this_process
from tests.support.operations import beat, safeguards, store
from tests.support.options import Options
from tests.support.servers import SharedServers

ADMIN = "/admin/celery_safeguards"
MAX_STEP_SECONDS = 1800
TABLES = ["stored", "scopes"]

# 20 tasks on 3 queues, stored over 12 days, in transactions of 10. A tenth have failed, and
# 1,000 are of the task "rare". There is a cutoff for every tenth row.
FILL = """
INSERT INTO celery_safeguards_message (id, format, namespace, state, task, task_id, queue, shape,
    reason, attempts, created_at, due_at, size, marks, envelope, body)
SELECT (random() * 4e18)::bigint / 2097152 * 2097152 + n, format, namespace, s,
    CASE WHEN n <= 1000 THEN 'rare' ELSE 'shop.task_' || n / 10 % 20 END, 'id-' || n,
    'queue_' || n % 3, shape, reason, 0, created_at - n / 10 * (10368000000000 / {rows}),
    CASE WHEN s <> 'failed' THEN created_at + 86400000000 END, size,
    '{{"v":1,"scopes":["campaign:' || n % 5000 || '"]}}', envelope, body
FROM celery_safeguards_message, generate_series(1, {rows}) n, LATERAL (SELECT CASE
    WHEN n <= 1000 OR n % 10 = 0 THEN 'failed' WHEN n % 10 < 4 THEN 'parked'
    WHEN n % 10 < 7 THEN 'waiting' ELSE 'held' END s) states
"""
FILL_CUTOFFS = """
INSERT INTO celery_safeguards_revocation (id, namespace, scope, cutoff, covers_unstamped)
SELECT md5(n::text), 'project', 'account:' || n,
    (EXTRACT(EPOCH FROM now()) * 1000000)::bigint - n * (10368000000000 / {rows}), false
FROM generate_series(1, {rows} / 10) n
"""
# Tracked tasks that ended over the last day, but for a tenth that are queued. One scope has 1,000
# of them, one has nine tenths, and the others have 100 each.
FILL_TRACKED = """
INSERT INTO celery_safeguards_message (id, format, namespace, origin, state, task, task_id, queue,
    shape, reason, attempts, created_at, queued_at, started_at, ended_at, aged_from, size, marks,
    envelope, body)
SELECT (random() * 4e18)::bigint / 2097152 * 2097152 + n, 2, namespace, %(origin)s, s,
    'shop.task_' || n / 10 %% 20, md5(n::text)::uuid, 'queue_' || n %% 3, shape, '', 0, at,
    CASE WHEN s <> 'queued' THEN at END, CASE WHEN s <> 'queued' THEN at + 1000 END,
    CASE WHEN s <> 'queued' THEN at + 2000 END, at + 2000,
    CASE WHEN s = 'succeeded' THEN 0 ELSE size END,
    '{"v":1,"scopes":["' || CASE WHEN n %% (%(rows)s / 1000) = 5 THEN 'small'
        WHEN n <= %(rows)s * 0.9 + 900 THEN 'large' ELSE 'other:' || n / 100 END || '"]}',
    CASE WHEN s = 'succeeded' THEN '' ELSE envelope END,
    CASE WHEN s = 'succeeded' THEN '' ELSE body END
FROM celery_safeguards_message, generate_series(1, %(rows)s) n, LATERAL (SELECT
    created_at - n * (86400000000 / %(rows)s) AS at,
    CASE WHEN n %% 101 < 10 THEN 'queued' WHEN n %% 101 = 10 THEN 'errored' ELSE 'succeeded' END s
) made
"""
FILL_INDEX = """
INSERT INTO celery_safeguards_scope (id, scope_key, row_id)
SELECT key # id, key, id FROM celery_safeguards_message
JOIN unnest(%s::text[], %s::int8[]) AS keys (scope, key) ON scope = split_part(marks, '"', 6)
"""
COUNT_SCOPES = """
SELECT COUNT(*) FROM celery_safeguards_scope WHERE scope_key = ANY(%s) GROUP BY scope_key ORDER BY 1
"""

READS = [
    "status",
    "list",
    "list --state failed --task shop.task_3",
    "list --older-than 5d",
    "list --scope campaign:7",
    "show id-5000",
    "revoke campaign:1",
    "replay --state failed --dry-run",
    f"{ADMIN}/overview/",
    f"{ADMIN}/storedmessage/",
    f"{ADMIN}/storedmessage/?after={{middle}}_0",
    f"{ADMIN}/storedmessage/?state=failed&queue=queue_1",
    f"{ADMIN}/storedmessage/?q=id-5000",
    f"{ADMIN}/storedmessage/?q=task_1",
    f"{ADMIN}/storedmessage/?scope=campaign:7",
    f"{ADMIN}/storedmessage/task/?id=id-5000",
    f"{ADMIN}/revocation/",
    f"{ADMIN}/revocation/?q=account:77777",
]
#: Each runs once, in this order, with how many messages it takes.
LONG_RUNS = {
    "list --limit 0": "all",
    "replay --task rare": "1,000",
    "discard --task rare --no-input": "1,000",
    "prune --older-than 11d": "about 1%",
    "replay --state failed": "about 9%",
}
#: The task that `show` is timed on.
TASK_ID = str(UUID(md5(b"5000").hexdigest()))
SCOPE_STEPS = [
    *(
        step.format(scope)
        for scope in ("small", "large")
        for step in (
            "pause({})",
            "resume({})",
            "pending({})",
            "pause {} --dry-run",
            "revoke {} --dry-run",
            "status --scope {}",
            "list --scope {}",
            "list --scope {} --since 12hago --until 6hago",
        )
    ),
    f"show {TASK_ID}",
    f"show {TASK_ID[:8].upper()}",
    "status",
    "scrape()",
    "replay --state errored --dry-run",
]
PAGES = [
    "overview/",
    "storedmessage/?state=any",
    "storedmessage/?state=succeeded",
    "storedmessage/?state=errored&task=shop.task_3",
    "storedmessage/?newer_than=12h&older_than=6h",
    "storedmessage/?scope=small",
    "storedmessage/?scope=large",
    "storedmessage/?q=task_1",
    f"storedmessage/?q={TASK_ID}",
    f"storedmessage/task/?id={TASK_ID}",
]
CALLS = {
    "pause": pause,
    "resume": resume,
    "pending": pending,
    "scrape": lambda _: metrics.Backlog().collect(),
}


def fill_tracked(rows):
    store(args=["x" * 200], message={"headers": {"padding": "x" * 500}})
    beat(queues=[f"queue_{n}" for n in range(3)])
    get_user_model().objects.create_superuser("admin")
    origin = Environment(current_app).origin(connections["default"])
    scopes = ["small", "large", *(f"other:{n}" for n in range(rows // 100 + 1))]
    with connection.cursor() as cursor:
        cursor.execute(FILL_TRACKED, {"rows": rows, "origin": origin})
        cursor.execute(FILL_INDEX, [scopes, [scope_index.key("project", each) for each in scopes]])
        cursor.execute("VACUUM ANALYZE")
        cursor.execute(COUNT_SCOPES, [[scope_index.key("project", each) for each in scopes[:2]]])
        return [count for (count,) in cursor.fetchall()]


def fill(rows):
    store(args=["x" * 200], message={"headers": {"padding": "x" * 500}})
    beat()
    get_user_model().objects.create_superuser("admin")
    with connection.cursor() as cursor:
        for statement in (FILL.format(rows=rows), FILL_CUTOFFS.format(rows=rows), "VACUUM ANALYZE"):
            cursor.execute(statement)
        cursor.execute("SELECT AVG(created_at)::bigint FROM celery_safeguards_message")
        return cursor.fetchone()[0]


def seconds_for(step, rounds):
    client, samples = Client(), []
    client.force_login(get_user_model().objects.get())
    for _ in range(rounds):
        started = perf_counter()
        if step.startswith("/"):
            assert "<td" in (page := client.get(step).text) or "No revocation" in page
        elif step.endswith(")"):
            name, _, scope = step[:-1].partition("(")
            CALLS[name](scope)
        else:
            assert safeguards(*step.split()).out
        samples.append(perf_counter() - started)
    return statistics.median(samples)


def measure(servers, table, rows, rounds):
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="operations-")))
        producer = Deployment(Options(admin=True), servers, directory, cleanup).producer

        def run(function, *args):
            producer.begin(function, *args)
            return producer.result(MAX_STEP_SECONDS)

        if table == "admin":
            run(fill_tracked, rows)
            for page in PAGES:
                yield page, run(seconds_for, f"{ADMIN}/{page}", rounds)
            return
        if table == "scopes":
            print(f"Tasks in the small and the large scope: {run(fill_tracked, rows)}")
            for step in SCOPE_STEPS:
                yield step, run(seconds_for, step, rounds)
            yield "replay --state errored (about 1%)", run(seconds_for, "replay --state errored", 1)
            return
        middle = run(fill, rows)
        for step in READS:
            name = step.replace(ADMIN, "admin: ").replace("{middle}_0", "the middle")
            yield name, run(seconds_for, step.format(middle=middle), rounds)
        for step, amount in LONG_RUNS.items():
            yield f"{step} ({amount})", run(seconds_for, step, 1)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmarks.operations", description=__doc__
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tables", nargs="+", choices=[*TABLES, "admin"], default=TABLES)
    arguments = parser.parse_args()
    if min(arguments.rows) < 10_000 or max(arguments.rows) > 2_000_000 or arguments.rounds < 1:
        parser.error("--rows is from 10000 to 2000000, and --rounds at least 1")
    isolate_this_process()
    with SharedServers() as servers:
        for table, rows in product(arguments.tables, arguments.rows):
            print(
                f"\n{table}, {rows:,} rows; {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
            )
            for name, seconds in measure(servers, table, rows, arguments.rounds):
                print(f"{seconds * 1000:10,.0f} ms  {name}", flush=True)


if __name__ == "__main__":
    # Under its own name, so that the producer can import what its functions use.
    from tools.benchmarks import operations

    operations.main()
