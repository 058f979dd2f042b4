"""A finished task message: serialized, routed, and ready for the broker or the table."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from json import loads as plain_loads
from time import time
from typing import Any

import kombu
from celery import Celery
from celery.app.task import Context
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import compression, serialization
from kombu.utils import json

from celery_safeguards import declarations
from celery_safeguards.marks import HEADER, Marks

PICKLE = "application/x-python-serialize"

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
_encode = json.JSONEncoder(separators=(",", ":")).encode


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
    marks: Marks = field(default_factory=Marks)

    @classmethod
    def received(
        cls, app: Celery, delivery: kombu.Message, queue: str, declare: kombu.Queue | None = None
    ) -> "Message":
        """A delivered message, addressed to the queue that it came from and no other."""
        facts = delivery.headers if "task" in delivery.headers else delivery.payload
        body = delivery.body
        if codec := delivery.headers.get("compression"):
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
            declare=[declarations.dump(declare)] if declare else [],
            eta=epoch_seconds(app, facts, "eta"),
            expires=epoch_seconds(app, facts, "expires"),
            marks=Marks.load(delivery.headers.get(HEADER)),
        )

    @classmethod
    def load(cls, envelope: str, body: bytes, marks: Marks) -> "Message":
        # kombu's hook for its own types takes longer than the parsing.
        fields = (json.loads if '"__type__"' in envelope else plain_loads)(envelope)
        known = {name: fields[name] for name in _ENVELOPE}
        if not all(map(isinstance, known.values(), _ENVELOPE.values())):
            raise TypeError("a field of the envelope has the wrong type")
        return cls(body=body.decode() if fields["text"] else body, marks=marks, **known)

    def envelope(self) -> str:
        """All but the body and our marks, as ASCII JSON."""
        fields = {name: getattr(self, name) for name in _ENVELOPE}
        fields["text"] = isinstance(self.body, str)
        return str(_encode(fields))

    def as_companion(self) -> dict[str, Any]:
        return _without(asdict(self), {"marks"})

    def body_bytes(self) -> bytes:
        return self.body.encode() if isinstance(self.body, str) else self.body

    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= time()

    def payload(self, accept: Collection[str]) -> Any:
        """The decoded body. Raises `ContentDisallowed` unless its content type is in `accept`."""
        body = self.body
        if codec := self.headers.get("compression"):
            body = compression.decompress(body, codec)
        return serialization.loads(body, self.content_type, self.content_encoding, accept=accept)

    def request(self, accept: Collection[str]) -> Context:
        """What `task.request` would be. If the body cannot be read, it has the headers alone."""
        fields = {**self.headers, "id": self.task_id, "task": self.task, HEADER: self.marks.dump()}
        try:
            payload = self.payload(accept)
            if isinstance(payload, Mapping):
                fields.update(payload)
            else:
                fields["args"], fields["kwargs"], workflow = payload
                fields.update(workflow or {})
        except Exception:
            fields["args"] = fields["kwargs"] = None
        return Context(
            fields,
            reply_to=self.properties.get("reply_to"),
            correlation_id=self.properties.get("correlation_id"),
            delivery_info={"exchange": self.exchange, "routing_key": self.routing_key},
        )


def accepted_content(app: Celery, *, pickle: bool) -> set[str]:
    """The content types that the app accepts. Only a worker may ask for pickle among them."""
    accepted = set(serialization.prepare_accept_content(app.conf.accept_content))
    # Signed messages can hold a pickle.
    return accepted if pickle else accepted - {PICKLE, "application/data"}


def epoch_seconds(app: Celery, facts: Mapping[str, Any], name: str) -> float | None:
    if not (value := facts.get(name)):
        return None
    return float(maybe_make_aware(maybe_iso8601(value), app.timezone).timestamp())


def _without(fields: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
