"""The filters of the list of messages, and the form that revokes."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from django import forms
from django.core.exceptions import ValidationError
from django.http import QueryDict

from celery_safeguards.db.rows import State
from celery_safeguards.operations import search
from celery_safeguards.operations.formatting import parse_duration
from celery_safeguards.operations.queries import Group, Key, Selection
from celery_safeguards.operations.status import MEANINGS
from celery_safeguards.operations.storage import Storage
from celery_safeguards.scopes import MAX_SCOPE_LENGTH

MAX_CHOICES = 200


class AgeField(forms.Field):
    def __init__(self) -> None:
        widget = forms.TextInput({"size": 8, "placeholder": "15m, 7d"})
        super().__init__(required=False, widget=widget)

    def to_python(self, value: str | None) -> int | None:
        try:
            return parse_duration(value) if value and value.strip() else None
        except ValueError as error:
            raise ValidationError(str(error)) from None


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


def _name(widget: forms.Widget | type[forms.Widget] = forms.Select) -> forms.CharField:
    # Not a ChoiceField: a name whose last row has gone should find nothing, and not be an error.
    return forms.CharField(required=False, strip=False, max_length=MAX_SCOPE_LENGTH, widget=widget)


UNCOUNTED = [state for state in State.ALL if state not in State.STORED]


class MessageFilter(forms.Form):
    q = forms.CharField(
        label="Search",
        required=False,
        max_length=600,
        widget=forms.TextInput({"size": 30, "placeholder": "Task id, or part of a name"}),
    )
    state = _name()
    task = _name()
    queue = _name()
    scope = _name(forms.TextInput({"size": 14, "placeholder": "exact"}))
    older_than = AgeField()
    newer_than = AgeField()
    namespace = _name()
    after = KeyField(required=False)

    def __init__(self, data: QueryDict, storage: Storage) -> None:
        super().__init__(data, label_suffix="")
        self._storage = storage
        self._everything = search.groups(storage, Selection())
        self.namespace_name = data.get("namespace") or storage.namespace
        self._ours = [group for group in self._everything if group.namespace == self.namespace_name]
        for name in ("state", "task", "queue"):
            self._offer(name, self._ours, "All", MEANINGS if name == "state" else ())
        self._offer("namespace", self._everything, "This app's", ())
        if len(self._ours) == len(self._everything) and self.namespace_name == storage.namespace:
            del self.fields["namespace"]

    def _offer(
        self, name: str, groups: Sequence[Group], blank: str, always: Collection[str]
    ) -> None:
        totals: Counter[str] = Counter(dict.fromkeys(always, 0))
        for group in groups:
            totals[getattr(group, name)] += group.total
        names = list(totals) if always else sorted(dict(totals.most_common(MAX_CHOICES)))
        if (chosen := self.data.get(name)) and chosen not in names:
            names.append(chosen)
        choices = [(each, f"{each} ({totals[each]:,})") for each in names if each]
        if name == "state":  # These are not counted: there may be a million of them.
            choices = [each for each in choices if each[0] not in UNCOUNTED]
            choices += [(state, state) for state in UNCOUNTED]
        self.fields[name].widget.choices = [("", blank), *choices]

    def selection(self, now: int) -> Selection:
        given = self.cleaned_data
        selection = Selection(
            self.namespace_name,
            states=[given["state"]] if given["state"] else [],
            tasks=[given["task"]] if given["task"] else [],
            queues=[given["queue"]] if given["queue"] else [],
            scope=given["scope"] or None,
            since=None if given["newer_than"] is None else now - given["newer_than"],
            until=None if given["older_than"] is None else now - given["older_than"],
        )
        if not (text := given["q"]):
            return selection
        by_id = replace(selection, task_ids=[search.task_id_in(text)])
        names = selection.tasks or sorted({group.task for group in self._ours})
        matching = [name for name in names if text.lower() in name.lower()]
        if not matching or search.groups(self._storage, by_id):
            return by_id
        return replace(selection, tasks=matching)

    def groups(self, selection: Selection) -> list[Group]:
        if not set(selection.states) <= set(State.STORED) or selection != Selection(
            selection.namespace, selection.states, selection.tasks, selection.queues
        ):
            return search.groups(self._storage, selection)
        # The counts for the choices answer this too, which saves a second pass over the table.
        return [
            group
            for group in self._ours
            if group.state in (selection.states or [group.state])
            and group.task in (selection.tasks or [group.task])
            and group.queue in (selection.queues or [group.queue])
        ]


class RevokeForm(forms.Form):
    scope = forms.CharField(max_length=MAX_SCOPE_LENGTH, help_text="Exact text, like campaign:7.")
    before = forms.CharField(
        label="Created before",
        required=False,
        max_length=100,
        help_text="Empty for now, or 10m ago, or 2030-01-31T09:30:00Z.",
    )
    everything = forms.BooleanField(
        required=False, help_text="Also skip the scope's tasks that have no stamp."
    )

    def __init__(self, data: QueryDict | None, *, is_confirmed: bool) -> None:
        super().__init__(data)
        self._is_confirmed = is_confirmed

    def clean(self) -> None:
        # The confirmation sends both, so that the cutoff is the one that it showed.
        before = self.cleaned_data.get("before", "").lower()
        if self.cleaned_data["everything"] and before not in ("", "now") and not self._is_confirmed:
            raise ValidationError("Give a time, or revoke everything, but not both.")
