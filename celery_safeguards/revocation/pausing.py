"""`pause`, `resume` and `pending`. A worker's `check` and its `resuming` thread do the rest."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from celery import current_app
from django.db import connections
from django.db.models.signals import post_migrate
from django.dispatch import receiver

from celery_safeguards import conf, signals
from celery_safeguards.compat.django import is_banned_by_test
from celery_safeguards.db import pauses, rows, schema, transactions
from celery_safeguards.db.connections import Database
from celery_safeguards.db.hooks import CommitHook
from celery_safeguards.db.sql import Connection
from celery_safeguards.scopes import validated
from celery_safeguards.utils.calls import call_each

#: With `task_always_eager` no relay runs, so paused tasks wait here, each with its scopes.
eager_calls: list[tuple[Sequence[str], Callable[[], object]]] = []


@receiver(post_migrate)
def _forget_eager_calls(**_: object) -> None:
    """A test's database has been flushed."""
    eager_calls.clear()


def pause(*scopes: str) -> None:
    """Start none of these scopes' tasks, old or new, until `resume`. They wait, and lose nothing.

    It is part of the caller's transaction.
    """
    _change("pause", scopes, is_paused=True)


def resume(*scopes: str) -> None:
    """Let the tasks go that wait for these scopes. It is part of the caller's transaction."""
    _change("resume", scopes, is_paused=False)


def pending(scope: str) -> int:
    """How many tracked tasks of the scope have not ended. A `failed` one has."""
    return count_pending(conf.namespace(current_app), validated(scope))


def count_pending(namespace: str, scope: str) -> int:
    main, *others = map(Database, schema.aliases())
    databases = {main.run(schema.require).identity: main}
    for each in others:
        is_allowed = not is_banned_by_test(connections[each.alias])
        if is_allowed and (found := each.run(schema.find, current=True)):
            databases.setdefault(found.identity, each)
    return sum(each.run(rows.count_pending, namespace, scope) for each in databases.values())


def _change(verb: str, scopes: Sequence[str], is_paused: bool) -> None:
    if not scopes:
        raise TypeError(f"{verb}() needs at least one scope, like 'campaign:7'.")
    change = _Change(conf.namespace(current_app), tuple(map(validated, scopes)), is_paused)
    Database().run(schema.require)
    if not transactions.wait_in_main(change):
        _Change.after_commit("", [change])


@dataclass(eq=False)
class _Change(CommitHook):
    """Written at the commit, so that the last transaction to commit wins."""

    namespace: str
    scopes: Sequence[str]
    is_paused: bool
    is_written: bool = False

    goes_first = True

    @classmethod
    def before_commit(cls, connection: Connection, hooks: Sequence["_Change"]) -> None:
        if connection.alias == conf.settings().database:
            with suppress(transactions.NotWritten):  # Then just after the commit.
                transactions.write_before_commit(connection, _write, hooks)

    @classmethod
    def after_commit(cls, alias: str, hooks: Sequence["_Change"]) -> None:
        if not hooks[0].is_written:
            Database(outlives_rollback=True).run(_write, hooks)
        resumed = set()
        for (_, scope), is_paused in _last(hooks).items():
            (signals.paused if is_paused else signals.resumed).emit(None, scope=scope)
            if not is_paused:
                resumed.add(scope)
        due = [each for each in eager_calls if not resumed.isdisjoint(each[0])]
        eager_calls[:] = [each for each in eager_calls if resumed.isdisjoint(each[0])]
        call_each([call for _, call in due])


def _last(changes: Sequence[_Change]) -> dict[tuple[str, str], bool]:
    return {(each.namespace, scope): each.is_paused for each in changes for scope in each.scopes}


def _write(connection: Connection, changes: Sequence[_Change]) -> None:
    pauses.record(connection, _last(changes))
    for change in changes:
        change.is_written = True
