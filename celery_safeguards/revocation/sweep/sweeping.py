"""One scope's sweep, from its recorded cutoff. Start reading here."""

from contextlib import nullcontext, suppress

from celery_safeguards import conf, lineage
from celery_safeguards.compat.consumer import routed_queue
from celery_safeguards.compat.redis import is_kombu_redis
from celery_safeguards.db import revocations, schema, transactions
from celery_safeguards.db.capabilities import WorkerRegistry
from celery_safeguards.db.connections import Database
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.revocation.sweep.broker import connect
from celery_safeguards.revocation.sweep.messages import Finalizer, Matcher
from celery_safeguards.revocation.sweep.rows import sweep_rows
from celery_safeguards.utils.protocols import App


def sweep_scope(app: App, scope: str, hostname: str | None = None) -> int:
    """Take out and end the messages that a worker would skip. Returns how many.

    In a worker it may raise `Busy`, and is then to be repeated.
    """
    # Eager tasks have no queue. And a rollback could undo the cutoff, but not the sweep.
    if app.conf.task_always_eager or (not lineage.in_worker() and transactions.open_connections()):
        return 0
    main = Database()
    cutoff = main.run(revocations.cutoffs, conf.namespace(app), [scope]).get(scope)
    if cutoff is None:
        return 0
    matcher = Matcher(app, scope, cutoff)
    with connect(app) as broker:
        finalizer = Finalizer(app, broker, hostname)
        if is_kombu_redis(broker):
            # Here, since redis-py is optional.
            from celery_safeguards.revocation.sweep.queues import RedisQueues

            redis = RedisQueues(app, broker)
            queues, own_tasks = _known_queues_and_tasks(app, main)
            with redis.throttled(queues) if lineage.in_worker() else nullcontext():
                # Rows first: one that a relay sends meanwhile is then found in its queue.
                sweep_rows(main, matcher, finalizer)
                redis.sweep(queues, own_tasks, matcher, finalizer)
        else:
            sweep_rows(main, matcher, finalizer)
        # Last, since any of them may be down.
        for database in map(Database, schema.aliases()[1:]):
            if database.run(schema.is_ready):
                sweep_rows(database, matcher, finalizer)
    return finalizer.count


def _known_queues_and_tasks(app: App, database: Database) -> tuple[list[str], set[str]]:
    """Those of the app, of its routes, and of its live workers."""
    names = {*app.tasks, *conf.settings().renamed, *conf.settings().retired}
    queues: list[object] = [app.conf.task_default_queue, *app.amqp.queues]
    for task in list(app.tasks.values()):
        queues.append(getattr(task, "queue", None))
        with suppress(Exception):  # A router may need arguments.
            queues.append(routed_queue(app, task))
    workers = WorkerRegistry()
    database.run(workers.refresh, Environment(app).live_workers(database))
    for worker in workers.all():
        queues += worker.queues
        names.update(worker.tasks)
    return sorted({str(getattr(queue, "name", queue)) for queue in queues if queue}), names
