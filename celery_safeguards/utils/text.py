"""Users' text, made fit for an error message, a log line or a column."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from hashlib import blake2b

# Parts of words and emoji that `str.isprintable` refuses. A joiner with only ASCII around it
# joins nothing, and would make two names look alike, so it is not among them.
_KEPT = re.compile(
    r"("
    r"(?<=[^\x00-\xa0\u2000-\u206f])[\u200c\u200d]|[\u200c\u200d](?=[^\x00-\xa0\u2000-\u206f])"
    r"|\U0001f3f4[\U000e0030-\U000e007a]{2,7}\U000e007f"  # The flag of a region.
    r"|[\U0001f300-\U0001faff]"  # An emoji may be newer than this Python.
    r")"
)
_ESCAPED = re.compile(r"(?<!\\)\\(?:u200[cd]|U000e00[3-7][0-9a-f]|U0001f[3-9a][0-9a-f]{2})")


def printable(text: str, limit: int = 255) -> str:
    """Escape what a terminal would obey or a database refuse, and cut to `limit` characters."""
    return _escape(text[:limit])[:limit]


def readable(text: str, limit: int = 255) -> str:
    """Text for a person to read, of at most `limit` characters. Never store or compare it.

    Joiners in words and emoji stay; controls and direction overrides are escaped. Longer text
    loses its middle to a mark with a digest of the whole, so that two long names differ.
    """
    ends = text if len(text) <= 2 * limit else text[: limit + 1] + text[-limit - 1 :]
    parts = _KEPT.split(ends)
    shown = "".join(part if index % 2 else _escape(part) for index, part in enumerate(parts))
    if len(shown) <= limit:
        return shown
    mark = f"…[{digest(text)[:4]}]…" if limit >= 24 else "…"[:limit]
    tail = (limit - len(mark)) // 3
    return shown[: limit - len(mark) - tail] + mark + shown[len(shown) - tail :]


def readable_stored(text: str, limit: int = 255) -> str:
    """`readable`, for text that `printable` or `repr` has escaped, such as a row's task name."""
    return readable(_ESCAPED.sub(lambda found: chr(int(found[0][2:], 16)), text), limit)


def _escape(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe(error: BaseException) -> str:
    # Only the first line: on the later ones, databases quote the row that they refused.
    return printable(f"{type(error).__name__}: {error}".partition("\n")[0])


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known name, or else all of them."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Known: {', '.join(sorted(by_lower_case.values())) or 'none'}."


def digest(*parts: object) -> str:
    """A short name for these values, from which they cannot be read back."""
    return blake2b(ascii(parts).encode(), digest_size=6).hexdigest()
