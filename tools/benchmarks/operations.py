"""`python -m tools.benchmarks.operations`: the admin's pages and each command, on a large table.

The table is on a private PostgreSQL with its default settings, vacuumed and analyzed. Commands run
through `call_command` and pages through Django's test client, in a process that is already up, so
the figures leave out the start of Python and Django. Each is the median of its rounds.
"""

import argparse
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

from django.contrib.auth import get_user_model
from django.db import connection
from django.test import Client

from tests.support.deployment import Deployment
from tests.support.environment import isolate_this_process
from tests.support.operations import beat, safeguards, store
from tests.support.options import Options
from tests.support.servers import SharedServers

ADMIN = "/admin/celery_safeguards"
MAX_STEP_SECONDS = 1800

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
        else:
            assert safeguards(*step.split()).out
        samples.append(perf_counter() - started)
    return statistics.median(samples)


def measure(servers, rows, rounds):
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="operations-")))
        producer = Deployment(Options(admin=True), servers, directory, cleanup).producer

        def run(function, *args):
            producer.begin(function, *args)
            return producer.result(MAX_STEP_SECONDS)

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
    arguments = parser.parse_args()
    if min(arguments.rows) < 10_000 or max(arguments.rows) > 2_000_000 or arguments.rounds < 1:
        parser.error("--rows is from 10000 to 2000000, and --rounds at least 1")
    isolate_this_process()
    with SharedServers() as servers:
        for rows in arguments.rows:
            print(f"\n{rows:,} rows; {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
            for name, seconds in measure(servers, rows, arguments.rounds):
                print(f"{seconds * 1000:10,.0f} ms  {name}", flush=True)


if __name__ == "__main__":
    # Under its own name, so that the producer can import what its functions use.
    from tools.benchmarks import operations

    operations.main()
