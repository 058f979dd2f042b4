"""Users' text, made fit for an error message, a log line or a column."""

from collections.abc import Iterable
from difflib import get_close_matches
from hashlib import blake2b


def printable(text: str, limit: int = 255) -> str:
    """Escape what a terminal would obey or a database refuse, and cut to `limit` characters."""
    text = text[:limit]
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)[:limit]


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
