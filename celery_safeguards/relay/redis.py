"""Redis: each queue's part of a batch in one round trip, where kombu can."""

import re
from collections import defaultdict
from collections.abc import Sequence, Set
from contextlib import suppress
from itertools import groupby
from time import time_ns

from kombu.utils.encoding import bytes_to_str
from redis.exceptions import NoPermissionError, ResponseError

from celery_safeguards.compat.kombu import is_expiring
from celery_safeguards.message import Message
from celery_safeguards.relay.transport import TOKEN_PREFIX, PublishResult, Transport, headers_of

MARKERS_KEY = "celery_safeguards.markers"

# How redis-py reports a pipeline's first error. It quotes the message, arguments and all.
_PIPELINE_ERROR = re.compile(r"Command # (\d+) \(.*\) of pipeline caused error: (.*)", re.DOTALL)


class RedisTransport(Transport):
    marks_redeliveries = keeps_markers = True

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
        return token, stored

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
