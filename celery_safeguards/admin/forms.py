"""The forms that name a scope."""

import re
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.core.exceptions import ValidationError
from django.http import HttpRequest

from celery_safeguards.operations import scopes
from celery_safeguards.operations.revoke import checked_cutoff
from celery_safeguards.operations.storage import OperationError, Storage

_ESCAPE = re.compile(r"\\(?:[nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


def scope_meant(storage: Storage, typed: str, namespace: str | None = None) -> str:
    """Pasted text may have stray spaces, or the escapes with which a page shows controls.

    Either could be part of a scope, so the first reading that names a known scope counts.
    """
    plain = _ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), typed)
    readings = dict.fromkeys([typed, typed.strip(), plain, plain.strip()])
    for scope in readings if len(readings) > 1 else ():
        if (
            scopes.is_paused(storage, scope, namespace)
            or scopes.cutoff_of(storage, scope, namespace)
            or any(scopes.count_by_state(storage, scope, namespace).values())
        ):
            return scope
    return typed.strip()


class ScopeForm(forms.Form):
    """A scope in the address is exact, and cannot be edited. `typed` only fills the field in."""

    scope = forms.CharField(
        strip=False,
        max_length=5000,
        widget=forms.TextInput({"dir": "auto", "autocapitalize": "off"}),
        help_text="Its exact text, like campaign:7.",
    )

    def __init__(self, request: HttpRequest, storage: Storage) -> None:
        self._request, self._storage = request, storage
        self._exact = request.GET.get("scope")
        has_nothing_to_fill = bool(self._exact) and len(self.base_fields) == 1
        super().__init__(
            request.POST if request.method == "POST" or has_nothing_to_fill else None,
            initial={**request.GET.dict(), "scope": self._exact or request.GET.get("typed")},
        )
        self.fields["scope"].disabled = bool(self._exact)

    def clean_scope(self) -> str:
        scope = self._exact or scope_meant(self._storage, self.cleaned_data["scope"])
        try:
            return scopes.checked([scope])[0]
        except OperationError as error:
            raise ValidationError(str(error)) from None

    def retyping_url(self) -> str:
        """This form with what was typed into it, or nothing if there was no form to fill."""
        if self._request.method != "POST" or "confirmed" in self.data:
            return ""
        typed = {name: self.data[name] for name in self.fields if self.data.get(name)}
        if self._exact:
            return f"?{urlencode({**self._request.GET.dict(), **typed})}"
        return f"?{urlencode({'typed': typed.pop('scope'), **typed})}"


class RevokeForm(ScopeForm):
    before = forms.CharField(
        label="Created before",
        required=False,
        max_length=100,
        help_text="Empty for now, or 10m ago, or 2025-01-31 09:30 UTC.",
    )
    everything = forms.BooleanField(
        required=False,
        help_text="Also skip the scope's tasks whose age is unknown, such as those that another "
        "program sent. Later tasks still run.",
    )
    forever = forms.BooleanField(
        required=False, help_text="Also skip every later task, as for a deleted customer."
    )

    def clean(self) -> dict[str, Any]:
        given = self.cleaned_data
        before = given.get("before", "")
        # The confirmation sends both, so that the cutoff is the one that it showed.
        if before.lower() not in ("", "now") and "confirmed" not in self.data:
            for name in filter(given.get, ("everything", "forever")):
                self.add_error(name, f"Give a time, or tick {name.capitalize()}, but not both.")
        try:
            given["cutoff"] = checked_cutoff(self._storage, [], before)
        except OperationError as error:
            self.add_error("before", str(error))
        return given
