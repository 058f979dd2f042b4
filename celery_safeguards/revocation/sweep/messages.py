"""Which messages a sweep takes, and how it ends them. What it cannot read is left to workers."""

import json
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kombu import Connection

from celery_safeguards import backends, lifecycle
from celery_safeguards.claim import Claim, Ending, give_token
from celery_safeguards.compat.consumer import TASK_ID_TYPES
from celery_safeguards.compat.redis import RedisChannel
from celery_safeguards.db.connections import Database
from celery_safeguards.db.revocations import Cutoff, reason_to_skip
from celery_safeguards.db.rows import Row, State
from celery_safeguards.lifecycle import DUPLICATE, Skipped
from celery_safeguards.message import HEADER, Message, accepted_content
from celery_safeguards.policy import scopes_of, task_sent_as
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.scopes import Scopes
from celery_safeguards.utils.protocols import App, Dispatcher, Request
from celery_safeguards.utils.text import printable


@dataclass(slots=True)
class RevokedMessage:
    #: Its row's id, or its index in a Redis list.
    position: int
    request: Request
    message: Message
    reason: str
    #: For a queue's entry: the same after a crash, and another for each copy of the message.
    claim: int = 0


def _quoted_twice(text: str) -> bytes:
    """A string of our header as it looks in a Redis entry: JSON inside JSON."""
    return json.dumps(json.dumps(text))[1:-1].encode()


_SCOPES_IN_ENTRY = _quoted_twice("scopes")
_HEADER_IN_ENTRY = json.dumps(HEADER).encode()


class Matcher:
    """Finds the messages that one scope's cutoff covers.

    Most messages are of other scopes, so a search of the text rules them out before any decoding.
    """

    def __init__(self, app: App, scope: str, cutoff: Cutoff) -> None:
        self.app, self.scope, self.cutoff = app, scope, cutoff
        self._accept = accepted_content(app, data_only=True)
        self._scope_in_header, self._scope_in_entry = json.dumps(scope), _quoted_twice(scope)

    def may_match_row(self, task: str, header: str) -> bool:
        if self._scope_in_header in header:
            return True
        return '"scopes"' not in header and bool(self._declared_scopes(task))

    def matches_entry(self, channel: RedisChannel, own_tasks: Container[str], entry: bytes) -> bool:
        """A queue may hold another app's tasks, whose scopes are not ours whatever their names."""
        try:
            if self._scope_in_entry not in entry and not self._goes_by_arguments(channel, entry):
                return False
            message = self.read_entry(channel, entry, "")
            return message.task in own_tasks and self.match(message, 0) is not None
        except Exception:
            return False

    def _goes_by_arguments(self, channel: RedisChannel, entry: bytes) -> bool:
        """Whether the entry names no scopes, and its task's arguments may still put it in ours."""
        if _SCOPES_IN_ENTRY in entry:
            return False
        if _HEADER_IN_ENTRY not in entry and not self.cutoff.covers_unstamped:
            return False
        task = channel.task_name_in(entry)
        return task is None or bool(self._declared_scopes(task))

    def read_entry(self, channel: RedisChannel, entry: bytes, queue: str) -> Message:
        return Message.received(self.app, channel.delivery_of(entry, self._accept), queue)

    def match(self, message: Message, position: int) -> RevokedMessage | None:
        """None unless the message is in the scope, and the cutoff covers it."""
        if (revoked := self.match_cutoff(message, position)) is None:
            return None
        scopes = message.header.scopes
        if scopes is None and (declared := self._declared_scopes(message.task)):
            scopes = declared.of(revoked.request.args or (), revoked.request.kwargs or {})
        return revoked if self.scope in (scopes or ()) else None

    def match_cutoff(self, message: Message, position: int) -> RevokedMessage | None:
        """For a message that is in the scope: None if it is too new, or cannot be read."""
        header = replace(message.header, scopes=[self.scope])
        reason = reason_to_skip(header, {self.scope: self.cutoff})
        if reason is None or message.content_type not in self._accept:
            return None
        if not (message.task_id and isinstance(message.task_id, TASK_ID_TYPES)):
            return None
        # Without its body, we could end neither its workflow nor its lock.
        request = message.request(self.app, data_only=True)
        return None if request.args is None else RevokedMessage(position, request, message, reason)

    def _declared_scopes(self, task: str) -> Scopes | None:
        return scopes_of(task_sent_as(self.app, task))


class Finalizer:
    """Ends swept messages as the worker's check would, and counts them."""

    def __init__(self, app: App, broker: Connection, hostname: str | None = None) -> None:
        self._app, self._broker, self._hostname = app, broker, hostname
        self.count = 0

    def end_each(self, messages: Sequence[RevokedMessage]) -> Iterator[int]:
        """Yield each position once its message has ended.

        The caller removes that message before the next is ended, so a crash repeats one at most.
        """
        for name in {message.request.task for message in messages}:
            backends.require(self._app, name)
        for message in messages:
            request, skip = self._ending(message)
            is_first = self._claim(message)
            lifecycle.finalize(self._app, request, skip if is_first else DUPLICATE, self._events)
            self.count += 1
            yield message.position

    def end_rows(
        self, database: Database, owner: int, rows: Sequence[tuple[Row, RevokedMessage]]
    ) -> None:
        messages = {row.id: message for row, message in rows}
        self.count += lifecycle.finalize_rows(
            self._app,
            database,
            owner,
            [row for row, _ in rows],
            lambda row: self._ending(messages[row.id]),
            self._events,
        )

    def _ending(self, message: RevokedMessage) -> tuple[Request, Skipped]:
        message.request.hostname = self._hostname
        return message.request, Skipped("revoked", message.reason)

    @cached_property
    def _events(self) -> Dispatcher:
        opened: Dispatcher = self._app.events.Dispatcher(
            self._broker, self._hostname, buffer_while_offline=False
        )
        return opened

    def _claim(self, swept: RevokedMessage) -> bool:
        """End its row, if it is tracked. False if another copy has started, or has been swept."""
        if not give_token(swept.message.header):
            return True
        asked, ending = (
            Claim(swept.message, swept.claim),
            Ending(State.REVOKED, printable(swept.reason, 2000)),
        )
        return Database(asked.alias).run(Environment(self._app).claim_and_end, asked, ending)
