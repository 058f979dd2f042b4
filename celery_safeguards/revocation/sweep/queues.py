"""Sweeping the queues of a Redis broker. Importing this needs redis-py."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any
from uuid import uuid4

from celery import Celery
from kombu import Connection
from redis import Redis, RedisError, ResponseError
from redis.exceptions import NoPermissionError

from celery_safeguards import conf
from celery_safeguards.db.revocations import Cutoff
from celery_safeguards.revocation.sweep import turns
from celery_safeguards.revocation.sweep.ending import Ending
from celery_safeguards.revocation.sweep.lease import Lost
from celery_safeguards.revocation.sweep.lists import Abandoned, ListSweep
from celery_safeguards.revocation.sweep.piles import Pile
from celery_safeguards.revocation.sweep.victims import Judge, Victim
from celery_safeguards.utils import log
from celery_safeguards.utils.text import describe, printable


class RedisQueues:
    """`broker` must be for this use alone."""

    def __init__(self, app: Celery, broker: Connection, ending: Ending) -> None:
        self._app, self._ending = app, ending
        self._channel = channel = broker.default_channel
        # kombu builds a client for every event, which is most of what one costs.
        with channel.conn_or_acquire() as kept:
            channel.conn_or_acquire = lambda client=None: nullcontext(client or kept)
        # kombu's own client would prefix only some of our keys.
        self._client: Any = Redis(connection_pool=channel.pool)
        self._prefix = channel.global_keyprefix
        self._register = f"{self._prefix}_safeguards.sweeps.{conf.namespace(app)}"

    @contextmanager
    def turn(self, queues: Iterable[str]) -> Iterator[None]:
        """Raises `Busy` if the queues are long, and another sweep is at them."""
        with ExitStack() as held:
            with suppress(ResponseError):  # The sweep itself will say what Redis refuses.
                if sum(map(self._channel._size, queues)) > turns.SHORT_BACKLOG:
                    key = f"{self._prefix}_safeguards.sweep-turn.{conf.namespace(self._app)}"
                    held.enter_context(turns.take_turn(self._client, key))
            yield

    def sweep(self, queues: Iterable[str], judge: Judge) -> None:
        for queue in queues:
            for priority in self._channel.priority_steps:
                name = self._channel._q_for_pri(queue, priority)
                try:
                    if self._client.llen(self._prefix + name):
                        self._sweep_list(queue, name, judge)
                except (Abandoned, ResponseError) as error:
                    log.logger.warning(
                        "Did not finish sweeping scope %r from queue %s (%s). "
                        "Workers will skip its revoked tasks.",
                        judge.scope,
                        printable(queue),
                        # Redis quotes the command that it refused, with a message in it.
                        describe(error).partition(" with args")[0],
                    )

    def _sweep_list(self, queue: str, name: str, judge: Judge) -> None:
        key, lock = self._prefix + name, f"{self._prefix}_safeguards.sweeping.{name}"
        notes = {"list": key, "queue": queue, "scope": judge.scope, "cutoff": judge.cutoff.instant}
        pile = Pile(self._client, self._register, uuid4().hex, notes)
        is_victim = partial(judge.condemns_entry, channel=self._channel)
        try:
            ListSweep(self._client, key, lock, is_victim).into(pile)
        except BaseException:
            with suppress(Lost, RedisError):
                if not pile.is_made():
                    pile.remove()
            raise
        self._finish(pile, inf)

    def unfinished(self) -> list[str]:
        with suppress(NoPermissionError):  # Then no sweep can have begun.
            return [name.decode() for name in self._client.smembers(self._register)]
        return []

    def recover(self, names: Iterable[str], deadline: float) -> bool:
        """Work on one pile whose owner has died. False if all are alive."""
        for name in names:
            pile = Pile(self._client, self._register, name, {})
            if pile.adopt():
                self._finish(pile, deadline)
                return True
        return False

    def _finish(self, pile: Pile, deadline: float) -> None:
        try:
            with suppress(Lost):  # A worker has taken over, or will.
                while entries := pile.next_victims():
                    self._end(pile, entries)
                    if monotonic() > deadline:
                        return
                pile.remove()
        finally:
            pile.lease.release()

    def _end(self, pile: Pile, entries: list[tuple[int, bytes]]) -> None:
        notes = pile.notes
        judge = Judge(self._app, notes["scope"], Cutoff(int(notes["cutoff"]), True))
        victims: list[Victim] = []
        for index, entry in entries:
            victim = None
            with suppress(Exception):
                message = judge.read_entry(entry, self._channel, notes["queue"])
                victim = judge.as_victim(message, index)
            if victim is None:
                # The process that swept it accepts a content type that this one does not.
                self._ending.end(victims, pile.drop_from)
                return pile.put_back(index)
            victims.append(victim)
        return self._ending.end(victims, pile.drop_from)
