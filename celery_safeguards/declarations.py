"""Queues and exchanges as JSON, so that another process can declare what the caller would have."""

from functools import lru_cache
from typing import Any

from kombu import Exchange, Queue, binding
from kombu.utils import json


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return [_without_none(item) for item in value] if isinstance(value, list) else value


@lru_cache(maxsize=1024)
def dump(entity: Queue | Exchange) -> str:
    kind = "queue" if isinstance(entity, Queue) else "exchange"
    return str(json.dumps({kind: _without_none(entity.as_dict(recurse=True))}))


def _with_exchange(fields: dict[str, Any]) -> dict[str, Any]:
    exchange = fields.get("exchange")
    return {**fields, "exchange": exchange and Exchange(**exchange)}


def load(declaration: str) -> Queue | Exchange:
    entity = json.loads(declaration)
    if "exchange" in entity:
        return Exchange(**entity["exchange"])
    fields = _with_exchange(entity["queue"])
    fields["bindings"] = [binding(**_with_exchange(bound)) for bound in fields.get("bindings", ())]
    return Queue(**fields)
