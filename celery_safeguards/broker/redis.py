"""Redis: a whole batch in one round trip."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from kombu import Connection
from kombu.utils import json
from redis.exceptions import NoPermissionError, ResponseError

from celery_safeguards.broker.link import Link, Report
from celery_safeguards.message import Message

_encode = json.JSONEncoder().encode


class RedisLink(Link):
    probe_is_proof = True

    def options(self, template: Connection, timeout: float) -> dict[str, Any]:
        timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        # A retry after a time-out would push the batch twice.
        return {**timeouts, "retry_on_timeout": False}

    def open(self) -> None:
        super().open()
        # Kept: kombu builds a client for every message, which is most of what a publish costs it.
        with self.channel.conn_or_acquire() as self.client:
            pass

    def ends_link(self, error: Exception) -> bool:
        if isinstance(error, ResponseError):  # Full, read-only or unable to save, if not these.
            return not isinstance(error, NoPermissionError) and "WRONGTYPE" not in str(error)
        return super().ends_link(error)

    def probe(self, patience: float) -> None:
        # Writes nothing, yet a full, paused or read-only Redis treats it as a write.
        with suppress(NoPermissionError):
            self.client.lpushx(f"{self.channel.global_keyprefix}_safeguards.probe", "")

    def send(self, messages: Sequence[Message], report: Report) -> None:
        lists: dict[str, dict[int, str]] = {}
        for position, message in enumerate(messages):
            try:
                self.declare(message)
                if not self._is_plain_push(message):
                    break
                key, payload = self._entry(message)
            except Exception as error:
                self.refuse(position, error, report)
            else:
                lists.setdefault(key, {})[position] = payload
        if lists or report.refused:
            self._push(lists, report)
        else:
            _, routed = next(groupby(messages, self._is_plain_push))
            super().send(list(routed), report)

    def _is_plain_push(self, message: Message) -> bool:
        expiring = getattr(self.channel, "_expires", ())
        return not message.exchange and message.routing_key not in expiring

    def _entry(self, message: Message) -> tuple[str, str]:
        prepared = self.prepare(message)
        self.channel._inplace_augment_message(prepared, "", message.routing_key)
        priority = self.channel._get_message_priority(prepared)
        return self.channel._q_for_pri(message.routing_key, priority), _encode(prepared)

    def _push(self, lists: dict[str, dict[int, str]], report: Report) -> None:
        for key, payloads in lists.items():
            try:
                self.client.lpush(key, *payloads.values())
            except ResponseError as error:
                for position in payloads:
                    self.refuse(position, error, report)
            else:
                report.sent.extend(payloads)
