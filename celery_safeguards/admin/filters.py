"""The filters of the list of messages."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from django import forms
from django.core.exceptions import ValidationError
from django.http import QueryDict

from celery_safeguards.admin.forms import scope_meant
from celery_safeguards.db.rows import State
from celery_safeguards.operations import search
from celery_safeguards.operations.formatting import parse_duration, parse_time
from celery_safeguards.operations.queries import Group, Key, Selection
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.text import printable, readable_stored

MAX_CHOICES = 200
MAX_TEXT_LENGTH = 5000
ANY_STATE = "any"
#: Of the revoked tasks, those that a revocation of the chosen scope skipped.
SKIPPED = "skipped"
_STATES: dict[str, Sequence[str]] = {"": (), ANY_STATE: State.ALL, SKIPPED: [State.REVOKED]}


class KeyField(forms.Field):
    """Where a page begins."""

    widget = forms.HiddenInput

    def to_python(self, value: str | None) -> Key | None:
        try:
            if not value:
                return None
            created_at, row_id = map(int, value[:50].split("_"))
            return Key(created_at, row_id, database="")
        except ValueError:
            raise ValidationError("This is not the address of a page.") from None


def _choice() -> forms.CharField:
    # Not a ChoiceField: a name whose last row has gone should find nothing, and not be an error.
    return forms.CharField(
        required=False, strip=False, max_length=MAX_TEXT_LENGTH, widget=forms.Select
    )


def _text(label: str, size: int, placeholder: str) -> forms.CharField:
    widget = forms.TextInput({"size": size, "placeholder": placeholder, "dir": "auto"})
    return forms.CharField(
        label=label, required=False, strip=False, max_length=MAX_TEXT_LENGTH, widget=widget
    )


class MessageFilter(forms.Form):
    q = _text("Search", 26, "Id, scope, or part of a name")
    state = _choice()
    task = _choice()
    queue = _choice()
    scope = _text("Scope", 14, "campaign:7")
    newer_than = _text("From", 20, "12h ago")
    older_than = _text("Until", 20, "2025-01-31 09:30 UTC")
    namespace = _choice()
    after = KeyField(required=False)

    def __init__(self, data: QueryDict, storage: Storage) -> None:
        given = data.dict()
        # Whoever looks for something wants it found, whatever became of it.
        is_a_search = any(given.get(name) for name in ("q", "scope", "newer_than", "older_than"))
        given["state"] = given.get("state") or (ANY_STATE if is_a_search else "")
        super().__init__(given, label_suffix="")
        self._storage, self.now = storage, storage.now()
        self._namespace = printable(data.get("namespace") or storage.namespace)
        self._stored = search.groups(storage, Selection())
        states = [(ANY_STATE, "Any"), *zip(State.ALL, State.ALL, strict=True)]
        states.append((SKIPPED, "skipped by scope"))
        self.fields["state"].widget.choices = (
            states if is_a_search else [("", "Stuck or held back"), *states]
        )
        self._offer("namespace", self._stored, "This app's")
        if {self._namespace, *(group.namespace for group in self._stored)} == {storage.namespace}:
            del self.fields["namespace"]
        for name in ("task", "queue"):
            self._offer(name, self._choices if self.is_valid() else [], "All")

    def _offer(self, name: str, groups: Sequence[Group], blank: str) -> None:
        totals: Counter[str] = Counter()
        for group in groups:
            totals[getattr(group, name)] += group.total
        names = sorted({*dict(totals.most_common(MAX_CHOICES)), self.data.get(name, "")} - {""})
        choices = [(each, f"{readable_stored(each, 80)} ({totals[each]:,})") for each in names]
        self.fields[name].widget.choices = [("", blank), *choices]

    def clean_newer_than(self) -> int | None:
        return self._instant(self.cleaned_data["newer_than"])

    def clean_older_than(self) -> int | None:
        return self._instant(self.cleaned_data["older_than"])

    def _instant(self, typed: str) -> int | None:
        if not typed.strip():
            return None
        with suppress(ValueError):
            return self.now - parse_duration(typed)
        try:
            return parse_time(typed, self.now)
        except ValueError as error:
            raise ValidationError(str(error)) from None

    def clean(self) -> None:
        since, until = map(self.cleaned_data.get, ("newer_than", "older_than"))
        if since is not None and until is not None and since > until:
            self.add_error("older_than", "This is earlier than From. Swap the two.")
        if self.data["state"] == SKIPPED and not self.data.get("scope", "").strip():
            self.add_error("scope", "Name the scope that was revoked.")

    @cached_property
    def task_ids(self) -> list[str]:
        """Those that the search names. They are found whatever the other filters say."""
        text = self.cleaned_data["q"].strip()
        return search.resolve_ids(self._storage, text) if text else []

    @cached_property
    def _without_names(self) -> Selection:
        given = self.cleaned_data
        return Selection(
            self._namespace,
            _STATES.get(given["state"], [given["state"]]),
            is_skipped_by_scope=given["state"] == SKIPPED,
            scope=scope_meant(self._storage, given["scope"], self._namespace) or None,
            active_since=given["newer_than"],
            active_until=given["older_than"],
        )

    @cached_property
    def _choices(self) -> list[Group]:
        """What the filters other than names leave. The list's own counts are among these."""
        if self.task_ids:
            return search.groups(self._storage, Selection(task_ids=self.task_ids))
        selection = self._without_names
        is_stored = set(selection.states) <= set(State.STORED)
        if not is_stored or selection != Selection(selection.namespace, selection.states):
            return search.groups(self._storage, selection)
        # That saves a second pass over the table.
        return [
            group
            for group in self._stored
            if group.namespace == self._namespace
            and group.state in (selection.states or [group.state])
        ]

    def matches(self) -> tuple[Selection, list[Group]]:
        """The selection, and its groups."""
        if self.task_ids:
            return Selection(task_ids=self.task_ids), self._choices
        task, queue, text = (self.cleaned_data[name] for name in ("task", "queue", "q"))
        selection = replace(
            self._without_names, tasks=[task] if task else [], queues=[queue] if queue else []
        )
        found = [
            group
            for group in self._choices
            if printable(task) in ("", group.task) and printable(queue) in ("", group.queue)
        ]
        if not text.strip():
            return selection, found
        part = printable(text.strip(), MAX_TEXT_LENGTH).lower()  # As the column has it.
        if named := [group for group in found if part in group.task.lower()]:
            return replace(selection, tasks=sorted({group.task for group in named})), named
        if selection.scope is not None:
            return replace(selection, task_ids=[text]), []
        selection = replace(selection, scope=scope_meant(self._storage, text, self._namespace))
        return selection, search.groups(self._storage, selection)
