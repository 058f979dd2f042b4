"""The list of paused scopes, and pausing and resuming one."""

from functools import partial

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse

from celery_safeguards.admin.base import PAGE_SIZE, View, may, require
from celery_safeguards.admin.forms import ScopeForm
from celery_safeguards.admin.scopes import ScopeAdmin
from celery_safeguards.operations import scopes
from celery_safeguards.operations.formatting import duration, iso
from celery_safeguards.operations.storage import Storage

CHANGES = {"pause": scopes.pause_scopes, "resume": scopes.resume_scopes}


class PauseAdmin(ScopeAdmin):
    """Not Django's change list: a row is one call, and only a scope's last row counts."""

    view_permission = "view_pause"

    def views(self) -> dict[str, View]:
        changes = {verb: partial(self.change, verb) for verb in CHANGES}
        return {"changelist": self.listing, "scope": self.scope, **changes}

    def listing(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        text, now = request.GET.get("q", "").strip().lower(), storage.now()
        found = [row for row in scopes.paused_scopes(storage) if text in row.scope.lower()]
        page = Paginator(found, PAGE_SIZE).get_page(request.GET.get("p"))
        return self.render(
            request,
            "pauses",
            "Paused scopes",
            first_page=page.has_previous() and self.section_url(q=text),
            next_page=page.has_next() and self.section_url(q=text, p=page.number + 1),
            pauses=[
                {
                    "scope": row.scope,
                    "age": duration(now - row.made_at),
                    "paused_at": iso(row.made_at),
                }
                for row in page
            ],
            pause_url=may(request, "pause_scope") and self.section_url("pause"),
        )

    def change(self, verb: str, request: HttpRequest, storage: Storage) -> HttpResponse:
        require(request, "pause_scope")
        form = ScopeForm(request, storage)
        if form.is_valid():
            scope = form.cleaned_data["scope"]
            is_confirmed = "confirmed" in request.POST
            [sentence] = CHANGES[verb](storage, [scope], dry_run=not is_confirmed)
            if is_confirmed:
                return self.report(request, storage, scope, sentence)
            return self.ask(request, verb, scope, [sentence], cancel_url=form.retyping_url())
        return self.render(
            request,
            "scope_form",
            f"{verb.capitalize()} a scope",
            lead="While a scope is paused, its tasks wait and lose nothing. Resume lets them go.",
            form=form,
            cancel_url=self.cancel_url(request),
        )
