"""The list of cutoffs, and revoking a scope."""

from collections.abc import Sequence
from typing import Any

from django.contrib import messages
from django.contrib.admin.models import CHANGE
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_safeguards.admin.forms import RevocationFilter, RevokeForm
from celery_safeguards.admin.pages import PAGE_SIZE, Pages, View, may, require, with_query
from celery_safeguards.db import revocations
from celery_safeguards.operations import finding, reports, revoking
from celery_safeguards.operations.places import Places, Refusal
from celery_safeguards.operations.reports import Revoked, Selection
from celery_safeguards.operations.wording import counted, moment
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import from_datetime


def revocation_rows(found: Sequence[Revoked], now: int) -> list[dict[str, Any]]:
    return [
        {
            "scope": printable(revoked.scope, 1000),
            "cutoff": moment(revoked.cutoff, now),
            "covers": "Everything" if revoked.covers_unstamped else "Stamped tasks",
        }
        for revoked in found
    ]


class RevocationAdmin(Pages):
    view_permission = "view_revocation"

    def views(self) -> dict[str, View]:
        return {"changelist": self.listing, "revoke": self.revoke}

    def listing(self, request: HttpRequest, places: Places) -> HttpResponse:
        form, now = RevocationFilter(request.GET, label_suffix=""), places.now()
        form.fields["namespace"].widget.attrs["placeholder"] = places.namespace
        found, page = [], 0
        if form.is_valid():
            given, page = form.cleaned_data, form.cleaned_data["page"] or 0
            found = places.main.run(
                reports.revocations,
                given["namespace"] or places.namespace,
                containing=given["q"],
                covers_unstamped=given["covers"] == "everything" if given["covers"] else None,
                limit=PAGE_SIZE + 1,
                offset=page * PAGE_SIZE,
                **form.window(now),
            )
        return self.render(
            request,
            "revocations",
            "Revocations",
            form=form,
            revocations=revocation_rows(found[:PAGE_SIZE], now),
            first_page=page and with_query(request, page=None),
            next_page=len(found) > PAGE_SIZE and with_query(request, page=str(page + 1)),
            revoke_url=may(request, "revoke_scope") and self.url("revocation_revoke"),
        )

    def revoke(self, request: HttpRequest, places: Places) -> HttpResponse:
        require(request, "revoke_scope")
        form = RevokeForm(request.POST if request.method == "POST" else None)
        if form.is_valid():
            scope, before, everything = (form.cleaned_data[name] for name in form.fields)
            try:
                cutoff = revoking.checked_cutoff(places, [scope], before)
            except Refusal as refusal:
                form.add_error(None, str(refusal))
            else:
                if "confirmed" not in request.POST:
                    # What is created while the question waits is not what was asked about.
                    fixed = {"before": cutoff.isoformat(), "everything": "on" if everything else ""}
                    effect = revoking.effect(from_datetime(cutoff), everything)
                    return self._confirm(request, places, scope, effect, fixed)
                [sentence] = revoking.revoke(places, [scope], cutoff, everything)
                key = revocations.key(places.namespace, scope)
                self.record(request, CHANGE, sentence, [(key, scope)])
                messages.success(request, sentence)
                return HttpResponseRedirect(self.url("revocation_changelist"))
        return self.render(request, "revoke", "Revoke a scope", form=form)

    def _confirm(
        self, request: HttpRequest, places: Places, scope: str, effect: str, fixed: dict[str, str]
    ) -> HttpResponse:
        stored = finding.total(finding.groups(places, Selection(places.namespace, scope=scope)))
        return self.render(
            request,
            "confirm",
            f"Revoke scope {scope!r}?",
            paragraphs=[
                f"If you do, {effect} A cutoff cannot be moved back.",
                f"The table holds {counted(stored, 'message')} of this scope. "
                "Those that the broker has are not counted, and are revoked too.",
            ],
            hidden={"scope": scope, **fixed}.items(),
            verb="revoke",
            cancel_url=self.url("revocation_changelist"),
        )
