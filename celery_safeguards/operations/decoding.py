"""Reading bodies and results in a command or a web process, where none may run code."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

from celery_safeguards.compat.serializers import is_data
from celery_safeguards.message import Message, accepted_content
from celery_safeguards.utils.protocols import App, Backend, Request

MAX_DECOMPRESSED_BYTES = 16 * 2**20
MAX_LZMA_MEMORY = 128 * 2**20

# Those that can stop at a size. Python can be built without the last two.
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "application/x-gzip": lambda: zlib.decompressobj(),
    "application/x-bz2": lambda: import_module("bz2").BZ2Decompressor(),
    "application/x-lzma": lambda: import_module("lzma").LZMADecompressor(memlimit=MAX_LZMA_MEMORY),
}


def request_of(app: App, message: Message) -> Request:
    """A message's request. Its `args` are None unless the body is data of a bounded size."""
    accepted = accepted_content(app, pickle=False)
    headers = dict(message.headers)
    codec = headers.pop("compression", None)
    # Not left to kombu, which decompresses first, and decodes signed messages though not accepted.
    if message.content_type not in accepted:
        body: str | bytes = b""
    else:
        body = _decompressed(message.body_bytes(), codec) if codec else message.body
    request: Request = replace(message, body=body, headers=headers).request(accepted)
    return request


def _decompressed(body: bytes, codec: str) -> bytes:
    """Empty if it is too large or damaged, or if the codec is not one of ours."""
    try:
        decompressor = _DECOMPRESSORS[codec]()
        data: bytes = decompressor.decompress(body, MAX_DECOMPRESSED_BYTES)
    except Exception:
        return b""
    return data if decompressor.eof else b""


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
