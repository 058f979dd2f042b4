"""The list of cutoffs, and revoking and unrevoking a scope."""

from collections.abc import Iterator
from typing import Any

from celery import current_app
from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.db import connections
from django.db.models import BigIntegerField, F, QuerySet, Value
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from celery_safeguards import conf
from celery_safeguards.admin.base import PAGE_SIZE, ModelAdmin, View, may, require
from celery_safeguards.admin.forms import RevokeForm, ScopeForm
from celery_safeguards.admin.scopes import ScopeAdmin
from celery_safeguards.db import sql
from celery_safeguards.db.revocations import FOREVER
from celery_safeguards.models import Revocation
from celery_safeguards.operations import scopes
from celery_safeguards.operations.formatting import moment, parse_duration
from celery_safeguards.operations.revoke import revoke_scopes
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.text import printable, readable

COVERS = {
    "stamped": "Older tasks",
    "everything": "Older tasks, and those of unknown age",
    "forever": "All tasks, later ones too",
}
Choices = list[tuple[str, str]]


class NamespaceFilter(admin.SimpleListFilter):
    """With no choice made, it shows this app's namespace and not all of them."""

    title = parameter_name = "namespace"

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin) -> Choices:
        stored = model_admin.get_queryset(request).order_by().values_list("namespace", flat=True)
        return [(name, name) for name in sorted({self._chosen(), *stored.distinct()})]

    def choices(self, changelist: ChangeList) -> Iterator[Any]:
        _all, *choices = super().choices(changelist)
        return ({**choice, "selected": choice["display"] == self._chosen()} for choice in choices)

    def queryset(
        self, request: HttpRequest, queryset: QuerySet[Revocation]
    ) -> QuerySet[Revocation]:
        return queryset.filter(namespace=self._chosen())

    def _chosen(self) -> str:
        return printable(self.value() or conf.namespace(current_app))


class CoversFilter(admin.SimpleListFilter):
    title, parameter_name = "what it covers", "covers"

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin) -> Choices:
        return list(COVERS.items())

    def queryset(
        self, request: HttpRequest, queryset: QuerySet[Revocation]
    ) -> QuerySet[Revocation]:
        if not self.value():
            return queryset
        if self.value() == "forever":
            return queryset.filter(cutoff=FOREVER)
        return queryset.filter(cutoff__lt=FOREVER, covers_unstamped=self.value() == "everything")


class MinAgeFilter(admin.SimpleListFilter):
    """The address may hold any age, and not only those that are offered."""

    title, parameter_name, lookup = "least age", "older_than", "cutoff__lte"

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin) -> Choices:
        return [(age, age) for age in ("1 hour", "1 day", "7 days", "30 days")]

    def queryset(
        self, request: HttpRequest, queryset: QuerySet[Revocation]
    ) -> QuerySet[Revocation]:
        if not (typed := self.value()):
            return queryset
        try:
            age = parse_duration(typed)
        except ValueError as error:
            messages.error(request, str(error))
            raise IncorrectLookupParameters from error
        return queryset.filter(**{self.lookup: F("now") - age})


class MaxAgeFilter(MinAgeFilter):
    title, parameter_name, lookup = "greatest age", "newer_than", "cutoff__gte"


class RevocationAdmin(ScopeAdmin):
    """Cutoffs are in one database, so the list is Django's own."""

    view_permission = "view_revocation"
    list_display = ("scope_text", "cutoff_text", "covers")
    list_display_links = actions = None
    list_filter = (CoversFilter, MinAgeFilter, MaxAgeFilter, NamespaceFilter)
    list_per_page = PAGE_SIZE
    ordering = ("-cutoff", "id")
    search_fields = ("scope",)
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    def views(self) -> dict[str, View]:
        return {
            "changelist": self.listing,
            "scope": self.scope,
            "revoke": self.revoke,
            "unrevoke": self.unrevoke,
        }

    def get_queryset(self, request: HttpRequest) -> QuerySet[Revocation]:
        """Each row has the database's time as `now`, since cutoffs are on that clock."""
        alias = conf.settings().database
        now = Value(sql.clock(connections[alias]), BigIntegerField())
        return Revocation.objects.using(alias).annotate(now=now)

    @admin.display(description="Scope")
    def scope_text(self, row: Revocation) -> str:
        url = self.section_url("scope", scope=row.scope, namespace=row.namespace)
        return format_html('<a href="{}"><bdi>{}</bdi></a>', url, readable(row.scope, 120))

    @admin.display(description="Skips tasks created before", ordering="cutoff")
    def cutoff_text(self, row: Revocation) -> str:
        return "Forever" if row.cutoff == FOREVER else moment(row.cutoff, vars(row)["now"])

    @admin.display(description="Covers")
    def covers(self, row: Revocation) -> str:
        if row.cutoff == FOREVER:
            return COVERS["forever"]
        return COVERS["everything" if row.covers_unstamped else "stamped"]

    def listing(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        revoke_url = may(request, "revoke_scope") and self.url("revocation_revoke")
        return self.changelist_view(request, {"title": "Revocations", "revoke_url": revoke_url})

    def revoke(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        require(request, "revoke_scope")
        form = RevokeForm(request, storage)
        if not form.is_valid():
            return self.render(
                request,
                "scope_form",
                "Revoke a scope",
                lead="Workers skip the scope's tasks that were created before the time that you "
                "give. To keep the work for later, pause the scope instead.",
                form=form,
                cancel_url=self.cancel_url(request),
            )
        scope, cutoff, everything, forever = (
            form.cleaned_data[name] for name in ("scope", "cutoff", "everything", "forever")
        )
        is_confirmed = "confirmed" in request.POST
        [sentence] = revoke_scopes(
            storage, [scope], cutoff, everything, forever, dry_run=not is_confirmed
        )
        if is_confirmed:
            return self.report(request, storage, scope, sentence)
        # The cutoff is fixed now, to spare tasks created before the answer.
        ticked = {name: "on" for name in ("everything", "forever") if form.cleaned_data[name]}
        return self.ask(
            request,
            "revoke",
            scope,
            [sentence, "Unrevoke undoes this, but a task that was skipped then needs a replay."],
            hidden={"before": cutoff.isoformat(), **ticked},
            cancel_url=form.retyping_url(),
        )

    def unrevoke(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        require(request, "revoke_scope")
        if not (form := ScopeForm(request, storage)).is_valid():
            cancel_url = self.cancel_url(request)
            return self.render(
                request, "scope_form", "Unrevoke a scope", form=form, cancel_url=cancel_url
            )
        scope, warnings = form.cleaned_data["scope"], []
        cutoff = scopes.cutoff_of(storage, scope)
        shown = f"{cutoff.instant} {cutoff.covers_unstamped}" if cutoff else ""
        if "confirmed" in request.POST:
            if shown in ("", request.POST.get("shown")):
                [sentence] = scopes.unrevoke_scopes(storage, [scope])
                return self.report(request, storage, scope, sentence)
            warnings.append("Nothing was done: the scope was revoked again since you were asked.")
        return self.ask(
            request,
            "unrevoke",
            scope,
            scopes.unrevoke_scopes(storage, [scope], dry_run=True),
            warnings=warnings,
            hidden={"shown": shown},
            cancel_url=form.retyping_url(),
        )
