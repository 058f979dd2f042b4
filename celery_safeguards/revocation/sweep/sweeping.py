"""One scope's sweep, from its recorded cutoff."""

from contextlib import nullcontext

from celery import Celery
from django.db import connections as django_connections

from celery_safeguards import conf, running
from celery_safeguards.db import revocations, schema, transactions
from celery_safeguards.db.connections import Database
from celery_safeguards.revocation.sweep import broker
from celery_safeguards.revocation.sweep.ending import Ending
from celery_safeguards.revocation.sweep.rows import sweep_rows
from celery_safeguards.revocation.sweep.victims import Judge


def sweep(app: Celery, scope: str, hostname: str | None = None) -> int:
    """Take out and end the messages that a worker would skip. Returns how many.

    In a worker it may raise `Busy`, before it has taken any.
    """
    # Eager tasks have no queue. And a rollback could undo the cutoff, but not the sweep.
    if app.conf.task_always_eager or (not running.in_worker() and transactions.open_connections()):
        return 0
    main = _database(conf.settings().database)
    cutoff = main.run(revocations.cutoffs, conf.namespace(app), [scope]).get(scope)
    if cutoff is None:
        return 0
    judge = Judge(app, scope, cutoff)
    with broker.connect(app) as connection:
        ending = Ending(app, main, connection, hostname)
        if broker.is_redis(connection):
            redis = broker.redis_queues(app, connection, ending)
            queues, own_tasks = main.run(broker.known_work, app)
            with redis.turn(queues) if running.in_worker() else nullcontext():
                # Rows first: one that a relay sends meanwhile is then found in its queue.
                sweep_rows(main, judge, ending)
                judge.own_tasks = own_tasks
                redis.sweep(queues, judge)
        else:
            sweep_rows(main, judge, ending)
        # Last, since any of them may be down.
        for database in map(_database, _other_aliases()):
            if database.run(schema.is_ready):
                sweep_rows(database, judge, ending)
    return ending.count


def _other_aliases() -> list[str]:
    return [
        alias
        for alias in django_connections
        if alias != conf.settings().database and schema.may_hold_rows(django_connections[alias])
    ]


def _database(alias: str) -> Database:
    return Database(alias)
