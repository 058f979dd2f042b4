"""A finished task message, as the broker and the table hold it, and our header on it."""

import json as plain_json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from operator import attrgetter
from time import time
from typing import Any

import kombu
from celery.app.task import Context
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import Exchange, Queue, binding, compression, serialization
from kombu.exceptions import DecodeError
from kombu.utils import json

from celery_safeguards import routing
from celery_safeguards.compat.serializers import decompress_bounded, is_data
from celery_safeguards.utils.protocols import App, Options, Request
from celery_safeguards.utils.timestamps import END_OF_TIME

HEADER = "safeguards"
VERSION = 1

_encode = plain_json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
# What `dump` writes for most tasks.
_USUAL = re.compile(
    rf'\{{"v":{VERSION}(?:,"token":([1-9]\d{{0,18}}))?(?:,"stamp":([1-9]\d{{0,18}}))?\}}', re.ASCII
)


@dataclass(slots=True)
class Header:
    #: For a tracked task: what all copies of the message share. It is the id of their row.
    token: int | None = None
    #: The alias of that row's database, unless it is the main one.
    database: str | None = None
    #: The token of the try that this one is a retry or a replacement of.
    follows: int | None = None
    #: Whether the broker may have had another copy before this one.
    resent: bool | None = None
    #: Whether the caller hid its arguments with `argsrepr` or `kwargsrepr`.
    hidden: bool | None = None
    #: The task's scopes; None if its producer did not know them.
    scopes: list[str] | None = None
    #: When it was created, on the database's clock.
    stamp: int | None = None
    #: The scopes for which it counts as created at another time.
    inherited: dict[str, int] | None = None
    #: Where the later steps of its workflow go, by task name. Never None on a tracked workflow.
    routes: dict[str, dict[str, Any]] | None = None
    #: For `once=True`: what release 0.1 takes for the token, and what tells the copies apart.
    once: int | None = None
    copy: int | None = None
    #: The cutoff in the key of its celery-singleton or celery-once lock.
    lock_generation: int | None = None
    #: The row in which it was last parked, and when it first was.
    row: int | None = None
    kept_at: int | None = None
    #: Its patience: when that began, and how much is spent.
    patient_since: int | None = None
    requeues: int | None = None
    #: How often it missed a live worker that could have run it.
    misses: int | None = None
    #: The count of its positional arguments and the names of the others: see `db.capabilities`.
    call_signature: str | None = None
    #: What a later release wrote, to be passed on unchanged.
    unknown: dict[str, Any] = field(default_factory=dict)

    def stamp_for(self, scope: str) -> int | None:
        return self.inherited.get(scope, self.stamp) if self.inherited else self.stamp

    def inherit(self, scope: str, stamp: int) -> None:
        self.inherited = {**(self.inherited or {}), scope: stamp}

    def renew_patience(self) -> None:
        self.patient_since = self.requeues = None

    def add_to(self, options: Options) -> None:
        """For a call that Celery publishes, or runs, itself."""
        options["headers"] = {**(options.get("headers") or {}), HEADER: self.dump()}

    def dump(self) -> str:
        if _rare_fields(self) == _UNSET:  # Most tasks. This is quicker than the encoder.
            token = "" if self.token is None else f',"token":{self.token}'
            stamp = "" if self.stamp is None else f',"stamp":{self.stamp}'
            return f'{{"v":{VERSION}{token}{stamp}}}'
        fields: dict[str, object] = {"v": VERSION}
        for key, name in HEADER_KEYS.items():
            if (value := getattr(self, name)) is not None:
                fields[key] = value
        return _encode(fields | self.unknown)

    @classmethod
    def load(cls, text: object) -> "Header":
        """Read a header that anyone may have written: what makes no sense is left out."""
        if isinstance(text, str) and (usual := _USUAL.fullmatch(text)):
            token, stamp = int(usual[1] or 0), int(usual[2] or 0)
            if _is_id(token) and _is_instant(stamp):
                return cls(token=token or None, stamp=stamp or None)
        header = cls()
        try:
            fields = plain_json.loads(text) if isinstance(text, str) else None
        except (ValueError, RecursionError):
            return header
        for name, value in fields.items() if isinstance(fields, dict) else ():
            if name in _VALID:
                if _VALID[name](value):
                    setattr(header, HEADER_KEYS[name], value)
            elif (name, value) != ("v", VERSION):
                header.unknown[name] = value
        return header


def _is_id(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31 - 1


def _is_instant(value: object) -> bool:
    return type(value) is int and 0 <= value <= END_OF_TIME


_VALID: dict[str, Callable[[Any], bool]] = {
    "token": _is_id,  # First: `relay.redis` finds it there without decoding the message.
    "database": lambda value: type(value) is str,
    "follows": _is_id,
    "resent": lambda value: value is True,
    "hidden": lambda value: value is True,
    "scopes": lambda value: type(value) is list and all(type(item) is str for item in value),
    "stamp": _is_instant,
    "inherited": lambda value: type(value) is dict and all(map(_is_instant, value.values())),
    "routes": lambda value: type(value) is dict and all(type(v) is dict for v in value.values()),
    "once": _is_id,
    "copy": _is_id,
    "era": _is_instant,
    "row": _is_id,
    "kept_at": _is_instant,
    "patient_since": _is_instant,
    "requeues": _is_count,
    "misses": _is_count,
    "shape": lambda value: type(value) is str,
}
#: Each stored key, with its attribute. The keys never change.
HEADER_KEYS = {key: key for key in _VALID} | {"era": "lock_generation", "shape": "call_signature"}
_rare_fields = attrgetter("unknown", *{*HEADER_KEYS.values()} - {"token", "stamp"})
_UNSET = _rare_fields(Header())


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return [_without_none(item) for item in value] if isinstance(value, list) else value


@lru_cache(maxsize=1024)
def dump_declaration(entity: Queue | Exchange) -> str:
    kind = "queue" if isinstance(entity, Queue) else "exchange"
    return str(json.dumps({kind: _without_none(entity.as_dict(recurse=True))}))


def _with_exchange(fields: dict[str, Any]) -> dict[str, Any]:
    exchange = fields.get("exchange")
    return {**fields, "exchange": exchange and Exchange(**exchange)}


def load_declaration(declaration: str) -> Queue | Exchange:
    entity = json.loads(declaration)
    if "exchange" in entity:
        return Exchange(**entity["exchange"])
    fields = _with_exchange(entity["queue"])
    fields["bindings"] = [binding(**_with_exchange(bound)) for bound in fields.get("bindings", ())]
    return Queue(**fields)


JSON, PICKLE = "application/json", "application/x-python-serialize"
_UNREAD = dict.fromkeys(["args", "kwargs", "callbacks", "errbacks", "chain", "chord"])

# These belong to one delivery. Sent again, CC would reach other queues, DelaySeconds would delay
# twice, and SQS would drop the message as a duplicate of itself.
_DELIVERY_HEADERS = frozenset({HEADER, "redelivered", "x-delivery-count", "CC", "BCC"})
_DELIVERY_PROPERTIES = frozenset(
    {
        "application_headers",
        "body_encoding",
        "content_encoding",
        "content_type",
        "delivery_info",
        "delivery_tag",
        "priority",
        "DelaySeconds",
        "delay_seconds",
        "MessageDeduplicationId",
    }
)
_ENVELOPE: dict[str, Any] = {
    "task": str,
    "task_id": object,
    "queue": str,
    "content_type": str | None,
    "content_encoding": str | None,
    "headers": dict,
    "properties": dict,
    "priority": object,
    "exchange": str,
    "routing_key": str,
    "declare": list,
    "eta": float | int | None,
    "expires": float | int | None,
    "companions": list,
}
_encode_envelope = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(slots=True)
class Message:
    task: str
    task_id: str
    queue: str
    body: str | bytes
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    priority: int | None
    exchange: str
    routing_key: str
    declare: list[str]
    #: Epoch seconds, on the clock of the host that called the task.
    eta: float | None = None
    expires: float | None = None
    #: The fields of each message that follows it, such as its `task-sent` event.
    companions: list[dict[str, Any]] = field(default_factory=list)
    header: Header = field(default_factory=Header)

    @classmethod
    def received(
        cls, app: App, delivery: kombu.Message, queue: str, declare: kombu.Queue | None = None
    ) -> "Message":
        """A delivered message, addressed to the queue that it came from and no other."""
        facts = delivery.headers if "task" in delivery.headers else delivery.payload
        body = delivery.body
        # With errors, kombu could not decompress it, and has left it as it came.
        if (codec := delivery.headers.get("compression")) and not delivery.errors:
            body = compression.compress(body, codec)[0]
        return cls(
            task=facts["task"],
            task_id=facts["id"],
            queue=queue,
            body=body if isinstance(body, str) else bytes(body),
            content_type=delivery.content_type,
            content_encoding=delivery.content_encoding,
            headers=_without(delivery.headers, _DELIVERY_HEADERS),
            properties=_without(delivery.properties, _DELIVERY_PROPERTIES),
            priority=delivery.properties.get("priority"),
            exchange="",
            routing_key=queue,
            declare=[dump_declaration(declare)] if declare else [],
            eta=epoch_seconds(app, facts, "eta"),
            expires=epoch_seconds(app, facts, "expires"),
            header=Header.load(delivery.headers.get(HEADER)),
        )

    @classmethod
    def load(cls, envelope: str, body: bytes, header: Header) -> "Message":
        # kombu's hook for its own types takes longer than the parsing.
        fields = (json.loads if '"__type__"' in envelope else plain_json.loads)(envelope)
        known = {name: fields[name] for name in _ENVELOPE}
        if not all(map(isinstance, known.values(), _ENVELOPE.values())):
            raise TypeError("a field of the envelope has the wrong type")
        return cls(body=body.decode() if fields["text"] else body, header=header, **known)

    @classmethod
    def unreadable(cls, task: str, task_id: str, queue: str, header: Header) -> "Message":
        """Enough of a message to end the task of a damaged row."""
        return cls(task, task_id, queue, b"", "", "", {}, {}, None, "", queue, [], header=header)

    def drop_stray_options(self) -> None:
        """Celery makes a property of any option. A broker ignores those, whatever their type."""
        for name, value in list(self.properties.items()):
            try:
                _encode_envelope(value)
            except (TypeError, ValueError):
                del self.properties[name]

    def envelope(self) -> str:
        """All but the body and our header, as ASCII JSON."""
        fields = {name: getattr(self, name) for name in _ENVELOPE}
        fields["text"] = isinstance(self.body, str)
        return str(_encode_envelope(fields))

    def as_companion(self) -> dict[str, Any]:
        return _without(asdict(self), {"header"})

    def body_bytes(self) -> bytes:
        return self.body.encode() if isinstance(self.body, str) else self.body

    def pin_to(self, queue: str) -> None:
        """A worker has had it from this queue. Address it there alone: any other has its copy."""
        self.properties.pop("MessageDeduplicationId", None)  # SQS would drop it as a repeat.
        if self.exchange or self.routing_key != queue:
            self.queue = self.routing_key = queue
            self.exchange, self.headers = "", _without(self.headers, _DELIVERY_HEADERS)

    def is_delayed_by_broker(self) -> bool:
        return routing.is_for_delays(self.exchange) or any(
            self.properties.get(name) for name in ("DelaySeconds", "delay_seconds")
        )

    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= time()

    def _payload(self, app: App, data_only: bool) -> Any:
        accept = accepted_content(app, data_only=data_only)
        # Not left to kombu, which decodes a signed message though its type is not accepted.
        if self.content_type not in accept:
            raise ValueError("its content type is not accepted")
        body = self.body
        if codec := self.headers.get("compression"):
            decompress = decompress_bounded if data_only else compression.decompress
            body = decompress(self.body_bytes(), codec)
        try:
            return serialization.loads(
                body, self.content_type, self.content_encoding, accept=accept
            )
        except DecodeError:
            if self.content_type == JSON and is_data(JSON):  # It may have a type that we lack.
                return plain_json.loads(body)
            raise

    def request(self, app: App, *, data_only: bool) -> Request:
        """What `task.request` would be. Its `args` are None if the body is not read.

        Only a worker may leave `data_only` off: decoding can then run code.
        """
        fields = {**self.headers, "id": self.task_id, "task": self.task, HEADER: self.header.dump()}
        try:
            payload = self._payload(app, data_only)
            if isinstance(payload, Mapping):
                fields.update(payload)
            else:
                fields["args"], fields["kwargs"], workflow = payload
                fields.update(workflow or {})
        except Exception:
            fields.update(_UNREAD)  # Headers are not signed, and must not pass for a workflow.
        request: Request = Context(
            fields,
            reply_to=self.properties.get("reply_to"),
            correlation_id=self.properties.get("correlation_id"),
            delivery_info={
                "exchange": self.exchange,
                "routing_key": self.routing_key,
                "queue": self.queue,
            },
        )
        return request


def accepted_content(app: App, *, data_only: bool) -> set[str]:
    """The content types that the app accepts, or those of them that are known to be data."""
    accepted = set(serialization.prepare_accept_content(app.conf.accept_content))
    return set(filter(is_data, accepted)) if data_only else accepted


def epoch_seconds(app: App, facts: Mapping[str, Any], name: str) -> float | None:
    if not (value := facts.get(name)):
        return None
    return float(maybe_make_aware(maybe_iso8601(value), app.timezone).timestamp())


def _without(fields: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    left = dict(fields)
    for name in left.keys() & names:
        del left[name]
    return left
