"""Markers: names that we keep in a broker, to know it again. `ownership` says what they mean."""

import re
from collections.abc import Collection
from time import monotonic

from celery_safeguards.relay.transport import TOKEN_PREFIX, Transport

#: Seconds between two looks at the broker. After a miss, they start at one and double.
SYNC_EVERY = 30


class Markers:
    """What one process knows of one broker. It puts them all back if the broker loses them."""

    def __init__(self, address: str, is_supported: bool) -> None:
        self.address = address
        #: False too if the credentials allow none.
        self.is_supported = is_supported
        #: What tells this broker from another at the same address.
        self.token = ""
        #: The tokens of brokers that were in use beside this one, and so are not its past.
        self.other_tokens: set[str] = set()
        self._present = frozenset([address])
        self._wanted: frozenset[str] = frozenset()
        self._absent: frozenset[str] = frozenset()
        self._due_at, self._pause = 0.0, SYNC_EVERY

    @property
    def is_due(self) -> bool:
        return self.is_supported and monotonic() >= self._due_at

    @property
    def is_synced(self) -> bool:
        return bool(self.token) or not self.is_supported

    @property
    def made_at(self) -> int | None:
        """When the token was made, on its maker's clock, if it says."""
        return (
            int(self.token[1:], 16)
            if re.fullmatch(f"{TOKEN_PREFIX}[0-9a-f]+", self.token)
            else None
        )

    def add(self, name: str) -> bool:
        """True if it is new."""
        if name in self._present:
            return False
        self._present |= {name}
        self.make_due()
        return True

    def has(self, name: str) -> bool | None:
        """None until the broker has been asked, which the next `sync` does."""
        if name in self._present:
            return True
        if name not in self._wanted:
            self._wanted |= {name}
            self.make_due()
        return False if name in self._absent or not self.is_supported else None

    def make_due(self) -> None:
        self._due_at, self._pause = 0, 1

    def put_off(self) -> None:
        is_settled = self.is_synced and self._wanted <= self._present
        self._due_at = monotonic() + (SYNC_EVERY if is_settled else self._pause)
        self._pause = min(2 * self._pause, SYNC_EVERY)

    def sync(self, transport: Transport) -> None:
        """Write ours, and read those that were asked for. Raises only for an outage."""
        if self.is_due:
            self.put_off()
        wanted = self._wanted - self._present
        try:
            token, found = transport.exchange_markers(self._present, wanted)
        except Exception as error:
            if transport.is_outage(error):
                raise
            self.is_supported = False
        else:
            self._learn(token, found, wanted)

    def _learn(self, token: str, found: Collection[str], wanted: frozenset[str]) -> None:
        self._present |= {token, *found}
        self._absent |= wanted
        self.token = self.token or token
