"""Which messages a sweep may take. Those that it cannot read are left to the worker's check."""

import json
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

from celery import Celery
from celery.app.task import Context
from kombu.utils import json as kombu_json

from celery_safeguards import conf
from celery_safeguards.db.revocations import Cutoff
from celery_safeguards.message import HEADER, Header, Message, accepted_content
from celery_safeguards.policy import find_task, scopes_of
from celery_safeguards.revocation.cutoffs import reason_to_skip
from celery_safeguards.scopes import Scopes


@dataclass(slots=True)
class Victim:
    #: Its row's id, or its index in a Redis list.
    place: int
    request: Context
    header: Header
    reason: str


def _quoted_twice(text: str) -> bytes:
    """A string of our header as it looks in a Redis entry: JSON inside JSON."""
    return json.dumps(json.dumps(text))[1:-1].encode()


_SCOPES_IN_ENTRY = _quoted_twice("scopes")
_HEADER_IN_ENTRY = json.dumps(HEADER).encode()


class Judge:
    def __init__(self, app: Celery, scope: str, cutoff: Cutoff) -> None:
        self.app, self.scope, self.cutoff = app, scope, cutoff
        #: A queue may hold another app's tasks, whose scopes are not ours whatever their names.
        self.own_tasks: Container[str] = ()
        self._accept = accepted_content(app, pickle=False)
        self._in_marks, self._in_entry = json.dumps(scope), _quoted_twice(scope)

    def suspects_row(self, task: str, header: str) -> bool:
        """A quick look, which clears most rows without fetching them."""
        return self._in_marks in header or ('"scopes"' not in header and bool(self._rules(task)))

    def condemns_entry(self, entry: bytes, channel: Any) -> bool:
        try:
            if self._in_entry not in entry and not self._needs_arguments(entry):
                return False
            message = self.read_entry(entry, channel, "")
            return message.task in self.own_tasks and self.verdict(message, 0) is not None
        except Exception:
            return False

    def _needs_arguments(self, entry: bytes) -> bool:
        if _SCOPES_IN_ENTRY in entry:
            return False
        if _HEADER_IN_ENTRY not in entry and not self.cutoff.covers_unstamped:
            return False
        task = json.loads(entry)["headers"].get("task")
        return task is None or bool(self._rules(task))  # Protocol 1 has the name in the body.

    def read_entry(self, entry: bytes, channel: Any, queue: str) -> Message:
        fields = kombu_json.loads(entry)
        if fields["content-type"] not in self._accept:
            raise ValueError("its content type is not accepted")
        delivery = channel.Message(fields, channel=channel, accept=self._accept)
        return Message.received(self.app, delivery, queue)

    def verdict(self, message: Message, place: int) -> Victim | None:
        victim = self.as_victim(message, place)
        if victim is None:
            return None
        scopes = message.header.scopes
        if scopes is None and (rules := self._rules(message.task)):
            scopes = rules.of(victim.request.args, victim.request.kwargs)
        return victim if self.scope in (scopes or ()) else None

    def as_victim(self, message: Message, place: int) -> Victim | None:
        """For a message that is in the scope: None if it is too new, or cannot be read."""
        header = replace(message.header, scopes=[self.scope])
        reason = reason_to_skip(header, {self.scope: self.cutoff})
        if reason is None or message.content_type not in self._accept:
            return None
        if not (message.task_id and isinstance(message.task_id, str)):
            return None
        # Without its body, we could end neither its workflow nor its lock.
        request = message.request(self._accept)
        return None if request.args is None else Victim(place, request, header, reason)

    def _rules(self, task: str) -> Scopes | None:
        return scopes_of(find_task(self.app, conf.settings().renamed.get(task, task)))
