"""Telling the serializers that only read data from those that may run code."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import Any

from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from kombu import serialization
from kombu.exceptions import ContentDisallowed

from celery_safeguards.utils.calls import setting
from celery_safeguards.utils.protocols import App, Backend

# Each with the full name of kombu's own decoder. Not YAML: its aliases let a few hundred bytes
# stand for a structure that takes hours to walk.
_DATA_DECODERS = {
    "application/json": "kombu.utils.json.loads",
    "application/x-msgpack": "kombu.serialization.register_msgpack.<locals>.unpack",
}
MAX_DECOMPRESSED_BYTES = 16 * 2**20
MAX_LZMA_MEMORY = 128 * 2**20

# Those that can stop at a size. Python can be built without the last two.
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "application/x-gzip": lambda: zlib.decompressobj(),
    "application/x-bz2": lambda: import_module("bz2").BZ2Decompressor(),
    "application/x-lzma": lambda: import_module("lzma").LZMADecompressor(memlimit=MAX_LZMA_MEMORY),
}
_is_data_only = ContextVar("is_data_only", default=False)


def is_data(content_type: str) -> bool:
    """Whether decoding this type runs nothing but kombu's own JSON or msgpack decoder."""
    # Private: a project can register any decoder under a known type, and nothing public shows it.
    decoder = serialization.registry._decoders.get(content_type)
    name = f"{getattr(decoder, '__module__', '')}.{getattr(decoder, '__qualname__', '')}"
    return name == _DATA_DECODERS.get(content_type)


def decompress_bounded(body: bytes, codec: str) -> bytes:
    """kombu's own has no limit. Raises if it is too large, or the codec cannot stop at a size."""
    decompressor = _DECOMPRESSORS[codec]()
    data: bytes = decompressor.decompress(body, MAX_DECOMPRESSED_BYTES)
    if not decompressor.eof:
        raise ValueError("it is too large, or damaged")
    return data


def non_data_backends(app: App) -> set[Backend]:
    """The result backends, of the app and of its tasks, that may run code to read a result."""
    backends = {app.backend, *(task.backend for task in app.tasks.values())}
    return {each for each in backends if _stores_results(each) and not is_data(each.content_type)}


def result_state(app: App, task_id: str) -> str | None:
    """None if results cannot be asked for here, or are not known to be data."""
    backend = app.backend
    # SQLAlchemy's backend can hold pickles whatever the serializer. Importing it needs SQLAlchemy.
    pickles = any(cls.__module__ == "celery.backends.database" for cls in type(backend).__mro__)
    if pickles or not (_stores_results(backend) and is_data(backend.content_type)):
        return None
    return str(backend.get_task_meta(task_id, cache=False)["status"])


def _stores_results(backend: Backend) -> bool:
    return not isinstance(backend, DisabledBackend | RPCBackend)


@contextmanager
def refusing_to_decode(backends: Iterable[Backend]) -> Iterator[None]:
    """Make these backends raise, in this thread alone, where they would decode a result.

    A patch: Celery reads a result before it overwrites it, and no option turns that off. The
    wrapper stays on the backend, which other threads may share, and does nothing outside the block.
    """
    for backend in backends:
        if "decode" not in vars(backend):
            vars(backend)["decode"] = partial(_decode, backend)
    with setting(_is_data_only, True):
        yield


def _decode(backend: Backend, payload: object) -> object:
    if _is_data_only.get() and payload is not None:
        raise ContentDisallowed(f"A result of type {backend.content_type} is not read here.")
    return type(backend).decode(backend, payload)
