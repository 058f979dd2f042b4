"""Asking the workers, by Celery's remote control, which queues they read and what they hold."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from celery_safeguards.utils.protocols import App

ANSWER_WITHIN = 1


class Holdings(NamedTuple):
    #: Those that were asked for, and that the worker has to account for.
    tokens: set[int]
    #: Whether it may have more that it has yet to read.
    is_behind: bool


def can_ask(app: App) -> bool:
    exchanges = app.connection_for_read().transport.implements.exchange_type
    return bool(app.conf.worker_enable_remote_control) and "fanout" in exchanges


def consumers(app: App) -> Mapping[str, Counter[str]]:
    """For each queue, the host names of its workers. Two may have the same."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    with _mailbox(app) as mailbox:
        for hostname, queues in _each(mailbox.multi_call("active_queues", timeout=ANSWER_WITHIN)):
            with suppress(KeyError, TypeError):
                for queue in queues:
                    found[queue["name"]][hostname] += 1
    return found


def holdings(app: App, hostnames: Sequence[str], tokens: Collection[int]) -> dict[int, Holdings]:
    """Of each of our workers that answers."""
    found: dict[int, Holdings] = {}
    if hostnames:  # By name, since a stock worker logs an error for a command that it lacks.
        with _mailbox(app) as mailbox:
            question = {"tokens": list(tokens)}
            replies = mailbox.call(list(hostnames), "safeguards_holds", question, ANSWER_WITHIN)
        for _, answer in _each(replies):
            with suppress(KeyError, TypeError):
                found[answer["worker"]] = Holdings(
                    set(answer["tokens"]), bool(answer.get("is_behind"))
                )
    return found


@contextmanager
def _mailbox(app: App) -> Iterator[Any]:
    with app.connection_for_read() as connection:
        mailbox = app.control.mailbox(connection.ensure_connection(max_retries=0))
        mailbox.producer_pool = None  # Or it would take one of the app's connections too.
        yield mailbox


def _each(replies: Sequence[Mapping[str, Any]] | None) -> Iterator[tuple[str, Any]]:
    for reply in replies or ():
        yield from reply.items()
