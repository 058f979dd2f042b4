"""The filters of the two lists, and the form that revokes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from django import forms
from django.core.exceptions import ValidationError

from celery_safeguards.operations import finding
from celery_safeguards.operations.places import Places
from celery_safeguards.operations.reports import Group, Key, Selection
from celery_safeguards.operations.status import MEANINGS
from celery_safeguards.operations.wording import parse_duration
from celery_safeguards.scopes import MAX_SCOPE_LENGTH

MOST_CHOICES = 200


class AgeField(forms.Field):
    def __init__(self) -> None:
        widget = forms.TextInput({"size": 8, "placeholder": "15m, 7d"})
        super().__init__(required=False, widget=widget)

    def to_python(self, value: Any) -> int | None:
        try:
            return parse_duration(value) if value and value.strip() else None
        except ValueError as error:
            raise ValidationError(str(error)) from None


class KeyField(forms.Field):
    """Where a page begins."""

    widget = forms.HiddenInput

    def to_python(self, value: Any) -> Key | None:
        try:
            if not value:
                return None
            created_at, row_id = map(int, value[:50].split("_"))
            return Key(created_at, row_id, database="")
        except ValueError:
            raise ValidationError("This is not the address of a page.") from None


def _name(widget: Any = forms.Select) -> forms.CharField:
    # Not a ChoiceField: a name whose last row has gone should find nothing, and not be an error.
    return forms.CharField(required=False, strip=False, max_length=MAX_SCOPE_LENGTH, widget=widget)


def _search(hint: str) -> forms.CharField:
    widget = forms.TextInput({"size": 30, "placeholder": hint})
    return forms.CharField(label="Search", required=False, max_length=600, widget=widget)


class Filter(forms.Form):
    def window(self, now: int) -> dict[str, Any]:
        ages = {"since": self.cleaned_data["newer_than"], "until": self.cleaned_data["older_than"]}
        return {bound: None if age is None else now - age for bound, age in ages.items()}


class MessageFilter(Filter):
    q = _search("Task id, or part of a name")
    state = _name()
    task = _name()
    queue = _name()
    scope = _name(forms.TextInput({"size": 14, "placeholder": "exact"}))
    older_than = AgeField()
    newer_than = AgeField()
    namespace = _name()
    after = KeyField(required=False)

    def __init__(self, data: Any, places: Places) -> None:
        super().__init__(data, label_suffix="")
        self._places = places
        self._everything = finding.groups(places, Selection())
        self.namespace_name = data.get("namespace") or places.namespace
        self._ours = [group for group in self._everything if group.namespace == self.namespace_name]
        for name in ("state", "task", "queue"):
            self._offer(name, self._ours, "All", MEANINGS if name == "state" else ())
        self._offer("namespace", self._everything, "This app's", ())
        if len(self._ours) == len(self._everything) and self.namespace_name == places.namespace:
            del self.fields["namespace"]

    def _offer(self, name: str, groups: Sequence[Group], blank: str, always: Any) -> None:
        totals: Counter[str] = Counter(dict.fromkeys(always, 0))
        for group in groups:
            totals[getattr(group, name)] += group.total
        names = list(totals) if always else sorted(dict(totals.most_common(MOST_CHOICES)))
        if (chosen := self.data.get(name)) and chosen not in names:
            names.append(chosen)
        choices = [(each, f"{each} ({totals[each]:,})") for each in names if each]
        self.fields[name].widget.choices = [("", blank), *choices]

    def selection(self, now: int) -> Selection:
        given = self.cleaned_data
        selection = Selection(
            self.namespace_name,
            states=[given["state"]] if given["state"] else [],
            tasks=[given["task"]] if given["task"] else [],
            queues=[given["queue"]] if given["queue"] else [],
            scope=given["scope"] or None,
            **self.window(now),
        )
        if not (text := given["q"]):
            return selection
        by_id = replace(selection, task_ids=[finding.task_id_in(text)])
        names = selection.tasks or sorted({group.task for group in self._ours})
        matching = [name for name in names if text.lower() in name.lower()]
        if not matching or finding.groups(self._places, by_id):
            return by_id
        return replace(selection, tasks=matching)

    def groups(self, selection: Selection) -> list[Group]:
        if selection != Selection(
            selection.namespace, selection.states, selection.tasks, selection.queues
        ):
            return finding.groups(self._places, selection)
        # The counts for the choices answer this too, which saves a second pass over the table.
        return [
            group
            for group in self._ours
            if group.state in (selection.states or [group.state])
            and group.task in (selection.tasks or [group.task])
            and group.queue in (selection.queues or [group.queue])
        ]


class RevocationFilter(Filter):
    q = _search("Part of a scope")
    covers = forms.ChoiceField(
        required=False,
        choices=[("", "All"), ("stamped", "Stamped tasks"), ("everything", "Everything")],
    )
    older_than = AgeField()
    newer_than = AgeField()
    namespace = _name(forms.TextInput({"size": 14}))
    page = forms.IntegerField(
        required=False, min_value=0, max_value=10**9, widget=forms.HiddenInput
    )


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
