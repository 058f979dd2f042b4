"""Users' text on a page. `bdi` keeps right-to-left text from moving what is beside it."""

import re

from django import template
from django.utils.html import format_html, format_html_join

from celery_safeguards.utils.text import readable, readable_stored

#: Room for any name, scope or reason.
WHOLE = 5000

_STRING = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")

register = template.Library()


@register.filter
def exact(text: object, limit: int = WHOLE) -> str:
    """For text that nothing has escaped, such as a scope."""
    return format_html("<bdi>{}</bdi>", readable(str(text), limit))


@register.filter
def stored(text: object, limit: int = WHOLE) -> str:
    """For a column of a message, and for a sentence that quotes a name."""
    return format_html("<bdi>{}</bdi>", readable_stored(str(text), limit))


@register.filter
def call(text: str) -> str:
    """For arguments. A right-to-left string would change places with a number after it."""
    parts = [*_STRING.split(text), ""]
    return format_html_join("", "{}<bdi>{}</bdi>", zip(parts[::2], parts[1::2], strict=True))
