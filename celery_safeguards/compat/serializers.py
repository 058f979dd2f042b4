"""Telling the serializers that only read data from those that may run code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from kombu import serialization
from kombu.exceptions import ContentDisallowed

from celery_safeguards.utils.protocols import Backend

# Each with the full name of kombu's own decoder. Not YAML: its aliases let a few hundred bytes
# stand for a structure that takes hours to walk.
_DATA_DECODERS = {
    "application/json": "kombu.utils.json.loads",
    "application/x-msgpack": "kombu.serialization.register_msgpack.<locals>.unpack",
}
_is_data_only = ContextVar("is_data_only", default=False)


def is_data(content_type: str) -> bool:
    """Whether decoding this type runs nothing but kombu's own JSON or msgpack decoder."""
    # Private: a project can register any decoder under a known type, and nothing public shows it.
    decoder = serialization.registry._decoders.get(content_type)
    name = f"{getattr(decoder, '__module__', '')}.{getattr(decoder, '__qualname__', '')}"
    return name == _DATA_DECODERS.get(content_type)


@contextmanager
def refusing_to_decode(backends: Iterable[Backend]) -> Iterator[None]:
    """Make these backends raise, in this thread alone, where they would decode a result.

    A patch: Celery reads a result before it overwrites it, and no option turns that off. The
    wrapper stays on the backend, which other threads may share, and does nothing outside the block.
    """
    for backend in backends:
        if "decode" not in vars(backend):
            vars(backend)["decode"] = partial(_decode, backend)
    token = _is_data_only.set(True)
    try:
        yield
    finally:
        _is_data_only.reset(token)


def _decode(backend: Backend, payload: object) -> object:
    if _is_data_only.get() and payload is not None:
        raise ContentDisallowed(f"A result of type {backend.content_type} is not read here.")
    return type(backend).decode(backend, payload)
