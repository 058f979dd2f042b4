"""Redis: a whole batch in one round trip."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from os import urandom
from time import monotonic
from typing import Any

import redis
from kombu import Connection
from kombu.utils import json
from redis.exceptions import NoPermissionError, ResponseError

from celery_safeguards.message import Message
from celery_safeguards.relay.transport import TIME_PER_BATCH, Link, Report, Unanswered

_encode = json.JSONEncoder(check_circular=False).encode  # The envelope has been through that.
# Before 5.3, a pool wants the name of a command. Since then, it warns of one.
_POOL_ARGUMENTS = ("LPUSH",) if redis.VERSION < (5, 3) else ()


def _as_json(prepared: dict[str, Any]) -> str:
    if prepared["properties"]["body_encoding"] != "base64":
        return str(_encode(prepared))
    body = prepared.pop("body")  # It may be megabytes, and has nothing to escape.
    return f'{{"body": "{body}", {_encode(prepared)[1:]}'


def timeout_options(connection: Connection, timeout: float) -> dict[str, Any]:
    options: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    # Sentinels get these only if they have no options of their own.
    if (own := connection.transport_options.get("sentinel_kwargs")) is not None:
        options["sentinel_kwargs"] = {**own, **options}
    return options


class RedisLink(Link):
    def options(self, template: Connection, timeout: float) -> dict[str, Any]:
        # A retry after a time-out would push the batch twice.
        return {**timeout_options(template, timeout), "retry_on_timeout": False}

    def open(self) -> None:
        super().open()
        self.channel._next_delivery_tag = lambda: urandom(16).hex()  # Quicker than a UUID.
        # Kept: kombu builds a client for every message, which is most of what a publish costs it.
        with self.channel.conn_or_acquire() as self.client:
            # The one that kombu opened to say PING, and would next use only to consume.
            self._socket = self.channel.async_pool.get_connection(*_POOL_ARGUMENTS)

    def ends_link(self, error: Exception) -> bool:
        if isinstance(error, ResponseError):  # Full, read-only or unable to save, if not these.
            return not isinstance(error, NoPermissionError) and "WRONGTYPE" not in str(error)
        return super().ends_link(error)

    def probe(self, patience: float) -> bool:
        # Writes nothing, yet a full, paused or read-only Redis treats it as a write.
        with suppress(NoPermissionError):
            self.client.lpushx(f"{self.channel.global_keyprefix}_safeguards.probe", "")
            return True
        return False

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
        return self.channel._q_for_pri(message.routing_key, priority), _as_json(prepared)

    def _push(self, lists: dict[str, dict[int, str]], report: Report) -> None:
        # Below the client, which would close the socket on a time-out, and so lose the answer.
        deadline = monotonic() + TIME_PER_BATCH
        for key, payloads in lists.items():
            self._unanswered = payloads.keys()
            key = f"{self.channel.global_keyprefix}{key}"
            command = self._socket.pack_command("LPUSH", key, *payloads.values())
            self._socket.send_packed_command([b"".join(command)], check_health=False)
            self.await_answers(report, self.timeout)
            if monotonic() > deadline:
                break

    def await_answers(self, report: Report, timeout: float) -> None:
        if not self._socket.can_read(timeout=timeout):
            raise Unanswered
        try:
            self._socket.read_response()
        except ResponseError as error:
            for position in self._unanswered:
                self.refuse(position, error, report)
        else:
            report.sent.extend(self._unanswered)
