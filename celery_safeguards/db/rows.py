"""A message as a row of the table."""

from dataclasses import dataclass
from os import urandom
from typing import Final

from celery.app.task import Context

from celery_safeguards.message import Header, Message

FORMAT = 1


class State:
    #: Committed, and not yet with the broker.
    WAITING: Final = "waiting"
    #: Not due for a long time.
    HELD: Final = "held"
    #: A worker got it and could not run it.
    PARKED: Final = "parked"
    #: Given up on, and kept for replay.
    FAILED: Final = "failed"
    ALL: Final = (WAITING, HELD, PARKED, FAILED)


def random_id() -> int:
    """62 bits, which leaves room to count up from it. Not `random`: users seed that."""
    return int.from_bytes(urandom(8), "big") >> 2


def stored_header(text: str, created_at: int) -> Header:
    header = Header.load(text)
    if header.stamp is None and header.kept_at is None:
        header.stamp = (
            created_at  # The INSERT that wrote the row was also the reading of the clock.
        )
    return header


@dataclass(slots=True)
class Row:
    id: int
    state: str
    message: Message
    envelope: str
    #: For a new row: the seconds until it is due, or None for never.
    delay: float | None = 0
    owner: int | None = None
    reason: str = ""
    attempts: int = 0
    created_at: int | None = None
    #: Whether the table has it, and whether a signal has said that the broker has it.
    is_stored: bool = True
    is_announced: bool = False


@dataclass(slots=True)
class RawRow:
    """A row as it was fetched, which may turn out to be unreadable."""

    id: int
    state: str
    task: str
    task_id: str
    queue: str
    attempts: int
    created_at: int
    header: str
    envelope: str
    body: bytes

    def read(self) -> Row:
        header = stored_header(self.header, self.created_at)
        message = Message.load(self.envelope, bytes(self.body), header)
        return Row(self.id, self.state, message, self.envelope, attempts=self.attempts)

    def request(self) -> Context:
        """Enough of a request to end the result of a row that cannot be read."""
        return Context(id=self.task_id, task=self.task, delivery_info={"routing_key": self.queue})
