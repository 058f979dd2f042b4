"""Sweeping the queues of a Redis broker. Importing this needs redis-py."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from time import monotonic
from uuid import uuid4

from kombu import Connection
from kombu.utils.encoding import bytes_to_str
from redis import Redis, RedisError, ResponseError
from redis.exceptions import NoPermissionError

from celery_safeguards import conf, lineage
from celery_safeguards.compat.redis import RedisChannel
from celery_safeguards.db.revocations import Cutoff
from celery_safeguards.db.rows import derived_id
from celery_safeguards.relay.redis import sweeps_key
from celery_safeguards.revocation.sweep.broker import Busy
from celery_safeguards.revocation.sweep.lists import Abandoned, LeaseLost, ListFilter, OldList
from celery_safeguards.revocation.sweep.messages import Finalizer, Matcher, RevokedMessage
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import describe, printable

#: Queued messages, in all, up to which a sweep is too short to be throttled.
SHORT_BACKLOG = 5000
#: Seconds for which one sweep keeps the others out, at most: it may have died.
MAX_THROTTLE = 60
REST_PER_SECOND_SWEPT = 2


class RedisQueues:
    def __init__(self, app: App, broker: Connection) -> None:
        self._app, self._channel = app, RedisChannel(broker)
        self._client = Redis(connection_pool=self._channel.pool)
        self._prefix, namespace = self._channel.prefix, conf.namespace(app)
        self._registry = self._prefix + sweeps_key(namespace)
        self._throttle = f"{self._prefix}_safeguards.sweep-turn.{namespace}"

    @contextmanager
    def throttled(self, queues: Iterable[str]) -> Iterator[None]:
        """Let long queues be swept one scope at a time, with a rest between. Raises `Busy`.

        Each sweep reads the whole backlog. Unchecked, a run of them takes every worker's time, and
        the backlog, and with it each further sweep, only grows.
        """
        is_throttled, began = self._begin_throttle(queues), monotonic()
        try:
            yield
        finally:
            if is_throttled:
                rest = min((monotonic() - began) * REST_PER_SECOND_SWEPT, MAX_THROTTLE)
                with suppress(RedisError):
                    self._client.pexpire(self._throttle, int(rest * 1000))

    def _begin_throttle(self, queues: Iterable[str]) -> bool:
        with suppress(ResponseError):  # The sweep itself will say what Redis refuses.
            lists = [name for queue in queues for name in self._channel.lists_of(queue)]
            if sum(map(self._length, lists)) > SHORT_BACKLOG:
                if not self._client.set(self._throttle, "", nx=True, ex=MAX_THROTTLE):
                    raise Busy("a long queue is being swept for another scope")
                return True
        return False

    def _length(self, name: str) -> int:
        return self._client.llen(self._prefix + name)

    def sweep(
        self,
        queues: Iterable[str],
        own_tasks: Container[str],
        matcher: Matcher,
        finalizer: Finalizer,
    ) -> None:
        is_revoked = partial(matcher.matches_entry, self._channel, own_tasks)
        for queue in queues:
            for name in self._channel.lists_of(queue):
                try:
                    if self._length(name):
                        self._finish(self._filter(queue, name, matcher, is_revoked), finalizer, inf)
                except (Abandoned, ResponseError) as error:
                    log.logger.warning(
                        "Did not finish sweeping scope %r from queue %s (%s). "
                        "Workers will skip its revoked tasks.",
                        matcher.scope,
                        printable(queue),
                        # Redis quotes the command that it refused, with a message in it.
                        describe(error).partition(" with args")[0],
                    )

    def _filter(
        self, queue: str, name: str, matcher: Matcher, is_revoked: Callable[[bytes], bool]
    ) -> OldList:
        key, lock = self._prefix + name, f"{self._prefix}_safeguards.sweeping.{name}"
        cutoff = str(matcher.cutoff.instant)
        details = {"list": key, "queue": queue, "scope": matcher.scope, "cutoff": cutoff}
        old = OldList(self._client, self._registry, uuid4().hex, details)
        try:
            # Or after one death, the sweeps that wait would fill every worker's pool.
            is_patient = not lineage.in_worker()
            ListFilter(self._client, key, lock, is_revoked).run(old, is_patient)
        except BaseException:
            with suppress(LeaseLost, RedisError):
                if not old.is_swapped_out():
                    old.delete()
            raise
        return old

    def unfinished(self) -> list[str]:
        """The names of the sweeps that have begun and not ended, whether or not they are alive."""
        with suppress(NoPermissionError):  # Then no sweep can have begun.
            return [bytes_to_str(name) for name in self._client.smembers(self._registry)]
        return []

    def take_over(self, names: Iterable[str], finalizer: Finalizer, deadline: float) -> bool:
        """Work on one sweep whose process has died. False if all are alive."""
        for name in names:
            old = OldList(self._client, self._registry, name, {})
            if old.take_over():
                self._finish(old, finalizer, deadline)
                return True
        return False

    def _finish(self, old: OldList, finalizer: Finalizer, deadline: float) -> None:
        try:
            with suppress(LeaseLost):  # A worker has taken over, or will.
                while entries := old.next_revoked():
                    self._end(old, entries, finalizer)
                    if monotonic() > deadline:
                        return
                old.delete()
        finally:
            old.lease.release()

    def _end(self, old: OldList, entries: list[tuple[int, bytes]], finalizer: Finalizer) -> None:
        """End the entries in order, up to the first that cannot be read. That one is put back.

        It was swept by a process that accepts a content type that this one does not.
        """
        details = old.details
        matcher = Matcher(self._app, details["scope"], Cutoff(int(details["cutoff"]), True))
        readable: list[RevokedMessage] = []
        with suppress(Exception):
            for index, entry in entries:
                message = matcher.read_entry(self._channel, entry, details["queue"])
                if (revoked := matcher.match_cutoff(message, index)) is None:
                    break
                revoked.claim = derived_id(entry)
                readable.append(revoked)
        for index in finalizer.end_each(readable):
            old.drop_from(index)
        if len(readable) < len(entries):
            old.put_back(entries[len(readable)][0])
