"""Telling a caller's keywords from those that a signal receiver added, and another will remove."""

import json
from collections.abc import Mapping
from contextlib import suppress

from celery_safeguards.compat import consumer as compat
from celery_safeguards.message import HEADER, Header
from celery_safeguards.utils.protocols import Kwargs


def callers_keywords(kwargs: Kwargs, headers: Mapping[str, object]) -> Kwargs:
    header = Header.load(headers.get(HEADER))
    if header.hidden and header.call_signature:
        with suppress(TypeError, ValueError, RecursionError):
            _, *names = json.loads(header.call_signature)
            return {name: value for name, value in kwargs.items() if name in names}
    if (own := compat.keywords_in_repr(kwargs, headers)) is not None:
        return own
    return {name: value for name, value in kwargs.items() if not name.startswith("_")}
