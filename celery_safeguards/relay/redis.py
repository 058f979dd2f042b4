"""Redis: publishing a batch in few round trips, and looking into its queues."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from itertools import count, groupby
from time import monotonic, time_ns
from typing import Any, NamedTuple

from kombu.utils.encoding import bytes_to_str
from redis import Redis
from redis.exceptions import NoPermissionError, ResponseError

from celery_safeguards.compat.kombu import is_expiring
from celery_safeguards.compat.redis import RedisChannel
from celery_safeguards.message import Message
from celery_safeguards.relay.transport import (
    ATTEND_EVERY,
    TOKEN_PREFIX,
    Loss,
    PublishResult,
    Survey,
    Transport,
    headers_of,
)
from celery_safeguards.utils.timestamps import SECOND

MARKERS_KEY = "celery_safeguards.markers"
DATA_KEY = "celery_safeguards.data"
TOUCH_EVERY = 1
MAX_LOSSES = 20
#: How many entries are read at once, and how many in search of a queue's next tracked message.
PAGE = 200
NEXT_READ = 5

# No argument can imitate this, since its quotes would be escaped.
_TOKEN = re.compile(rb'"safeguards": ?"\{\\"v\\":\d+,\\"token\\":(\d{1,19})')
# How redis-py reports a pipeline's first error. It quotes the message, arguments and all.
_PIPELINE_ERROR = re.compile(r"Command # (\d+) \(.*\) of pipeline caused error: (.*)", re.DOTALL)


def sweeps_key(namespace: str) -> str:
    """The set of the sweeps that have begun, and not ended."""
    return f"_safeguards.sweeps.{namespace}"


class _DataKey(NamedTuple):
    server: str
    #: A copy of the data that has this value has all that was sent before, on Redis's clock.
    seen_at: int
    #: What was sent between the two instants of each may be lost.
    losses: Sequence[tuple[int, int]] = ()

    @classmethod
    def load(cls, text: bytes | str | None) -> "_DataKey | None":
        with suppress(ValueError):
            server, *instants = bytes_to_str(text or "").split(":")
            seen_at, *ends = map(int, instants)
            return cls(server, seen_at, list(zip(ends[::2], ends[1::2], strict=True)))
        return None

    def dump(self) -> str:
        ends = (end for loss in self.losses[-MAX_LOSSES:] for end in loss)
        return ":".join(map(str, (self.server, self.seen_at, *ends)))


class RedisTransport(Transport):
    keeps_markers = shows_presence = True

    def is_outage(self, error: Exception) -> bool:
        if isinstance(error, ResponseError):  # Full, read-only or unable to save, if not these.
            return not isinstance(error, NoPermissionError) and "WRONGTYPE" not in str(error)
        return super().is_outage(error)

    def refuse(self, position: int, error: Exception, result: PublishResult) -> None:
        if isinstance(error, ResponseError):  # Redis has answered, so it surely lacks this one.
            result.tried.discard(position)
        super().refuse(position, error, result)

    def probe(self) -> bool:
        # Writes nothing, yet a full, paused or read-only Redis treats it as a write.
        with suppress(NoPermissionError), self.channel.conn_or_acquire() as client:
            client.lpushx(f"{self.channel.global_keyprefix}_safeguards.probe", "")
            return True
        return False

    def exchange_markers(self, ours: Set[str], wanted: Set[str]) -> tuple[str, Set[str]]:
        # kombu's client puts `global_keyprefix` before the key of both commands.
        with self.channel.conn_or_acquire() as client:
            stored = set(map(bytes_to_str, client.smembers(MARKERS_KEY)))
            tokens = [name for name in stored | ours if name.startswith(TOKEN_PREFIX)]
            token = min(tokens, default=f"{TOKEN_PREFIX}{time_ns() // 1000:x}")
            if missing := {*ours, token} - stored:
                client.sadd(MARKERS_KEY, *missing)
        self.losses()
        return token, stored

    @cached_property
    def _layout(self) -> RedisChannel:
        return RedisChannel(self.connection)

    @cached_property
    def _client(self) -> Redis:
        return Redis(connection_pool=self._layout.pool)

    def losses(self) -> list[Loss]:
        """A key says which server had these data, and when. So a flush or a failover shows."""
        key = self._layout.prefix + DATA_KEY
        try:
            stored, (seconds, microseconds) = self._client.get(key), self._client.time()
        except ResponseError:  # The credentials allow neither.
            return []
        now, server = seconds * SECOND + microseconds, str(self._info("server").get("run_id", ""))
        known = _DataKey.load(stored)
        if known is None:
            new = _DataKey(server, now, [] if self._has_only_evicted() else [(0, now)])
        elif "" in (server, known.server) or server == known.server or self._has_kept_its_log():
            new = known._replace(server=server or known.server)
        else:  # What an earlier one took may not have been missed yet.
            new = _DataKey(server, now, [*known.losses, (known.seen_at, now)])
        if new != known or now - new.seen_at > TOUCH_EVERY * SECOND:
            with suppress(ResponseError):  # It may be full.
                self._client.set(key, new._replace(seen_at=now).dump())
        return [Loss(*((now - end) / SECOND for end in loss)) for loss in new.losses]

    def _has_kept_its_log(self) -> bool:
        """Whether it has only restarted, with its append-only file, and was no replica."""
        was_replica = str(self._info("replication").get("master_replid2", "?")).strip("0")
        return bool(self._info("persistence").get("aof_enabled")) and not was_replica

    def _has_only_evicted(self) -> bool:
        has_evicted = bool(self._info("stats").get("evicted_keys"))
        return has_evicted and not any("flush" in name for name in self._info("commandstats"))

    def _info(self, section: str) -> Mapping[str, object]:
        with suppress(ResponseError):
            return self._client.info(section)
        return {}

    def attend(self, name: str, is_wanted: Callable[[], bool]) -> None:
        """A subscription ends with its connection."""
        with self._client.pubsub() as subscription:
            subscription.subscribe(self._layout.prefix + name)
            subscription.get_message(timeout=ATTEND_EVERY)  # Raises if it was refused.
            pinged_at = monotonic()
            while is_wanted():
                subscription.get_message(timeout=1)
                if monotonic() - pinged_at > ATTEND_EVERY:
                    subscription.ping()
                    pinged_at = monotonic()

    def is_attended(self, name: str) -> bool:
        with suppress(ResponseError):
            return bool(self._client.pubsub_numsub(self._layout.prefix + name)[0][1])
        return True

    def survey(self, queue: str) -> Survey:
        try:
            ends = [self._client.lrange(key, -NEXT_READ, -1) for key in self._keys_of(queue)]
        except ResponseError:  # There is no telling.
            return Survey(is_empty=False)
        tokens = [_tokens_of(entries)[-1:] for entries in ends if entries]
        return Survey(not tokens, [token for (token,) in tokens] if all(tokens) else None)

    def tokens_in(self, queue: str) -> set[int]:
        found: set[int] = set()
        for key in self._keys_of(queue):
            # From the end that is pushed to: a push then repeats an entry, and hides none.
            for start in count(0, PAGE):
                if not (entries := self._client.lrange(key, start, start + PAGE - 1)):
                    break
                found.update(_tokens_of(entries))
        return found

    def _keys_of(self, queue: str) -> list[str]:
        return [self._layout.prefix + name for name in self._layout.lists_of(queue)]

    def is_being_swept(self, namespace: str) -> bool:
        with suppress(NoPermissionError):
            return bool(self._client.scard(self._layout.prefix + sweeps_key(namespace)))
        return False

    def unacked_tokens(self) -> set[int]:
        return set(self._unacked().values())

    def restore(self, tokens: Set[int]) -> Set[int]:
        """To the front of their queues, as at the visibility timeout. This makes no copy."""
        found = {tag: token for tag, token in self._unacked().items() if token in tokens}
        for tag in found:
            self._layout.restore(tag)
        return set(found.values())

    def _unacked(self) -> dict[str, int]:
        with suppress(NoPermissionError):
            entries = self._client.hscan_iter(self._layout.unacked_key, count=PAGE)
            return {bytes_to_str(tag): token for tag, one in entries for token in _tokens_of([one])}
        return {}

    @staticmethod
    def max_lost_unseen(idle_slots: int, prefetch: int) -> int:
        return idle_slots + 1  # And one between the pop and kombu's record of it.

    def send(self, messages: Sequence[Message], result: PublishResult) -> None:
        if len(messages) == 1 or not getattr(self.producer, "supports_batch_publish", False):
            return super().send(messages, result)
        # A list that refuses one push refuses them all, so each has a pipeline to itself.
        for is_push, run in groupby(enumerate(messages), lambda entry: self._is_push(entry[1])):
            by_list: dict[object, list[int]] = defaultdict(list)
            for position, message in run:
                by_list[is_push and (message.routing_key, str(message.priority))].append(position)
            for positions in by_list.values():
                (self._push if is_push else self.send_each)(messages, positions, result)
        return None

    def _is_push(self, message: Message) -> bool:
        """Whether publishing it is one command, which its declaration may decide."""
        try:
            self.declare(message)
        except Exception as error:
            if self.is_outage(error):
                raise
            return False
        return not message.exchange and not is_expiring(self.channel, message.routing_key)

    def _push(
        self, messages: Sequence[Message], positions: list[int], result: PublishResult
    ) -> None:
        buffered = []
        try:
            with self.producer.batch(max_size=len(positions) + 1):
                for position in result.until_deadline(positions):
                    try:
                        self.publish(messages[position], headers_of(messages[position]))
                        buffered.append(position)
                    except Exception as error:
                        self.refuse(position, error, result)
        except Exception as failure:
            cause = failure.__cause__ if isinstance(failure.__cause__, Exception) else failure
            taken = 0
            if isinstance(cause, ResponseError) and (parts := _PIPELINE_ERROR.match(str(cause))):
                taken, cause.args = int(parts[1]) - 1, (parts[2],)
            result.sent.extend(buffered[:taken])
            if not isinstance(cause, ResponseError) or self.is_outage(cause):
                raise cause from None
            result.refused.extend((position, cause) for position in buffered[taken:])
        else:
            result.sent.extend(buffered)


def _tokens_of(entries: Iterable[Any]) -> list[int]:
    return [int(found[1]) for entry in entries if (found := _TOKEN.search(entry))]
