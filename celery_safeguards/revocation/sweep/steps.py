"""How many entries one Redis command may handle, so that it takes about a millisecond."""

from collections.abc import Sequence

FIRST_COUNT = 16
MOST_ENTRIES = 250
MOST_BYTES = 2**18


def next_count(entries: Sequence[bytes]) -> int:
    """Going by the last step's, since Redis cannot tell an entry's size without reading it."""
    fitting = MOST_BYTES * len(entries) // (sum(map(len, entries)) + 1)
    return max(min(fitting, 2 * len(entries), MOST_ENTRIES), 1)
