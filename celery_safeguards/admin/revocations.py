"""The list of cutoffs, and revoking a scope."""

from collections.abc import Iterator
from typing import Any

from celery import current_app
from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.db import connections
from django.db.models import BigIntegerField, F, QuerySet, Value
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_safeguards import conf
from celery_safeguards.admin.base import PAGE_SIZE, BaseAdmin, ModelAdmin, View, may, require
from celery_safeguards.admin.forms import RevokeForm
from celery_safeguards.db import revocations, sql
from celery_safeguards.models import Revocation
from celery_safeguards.operations import search
from celery_safeguards.operations.formatting import counted, moment, parse_duration
from celery_safeguards.operations.queries import Selection
from celery_safeguards.operations.revoke import checked_cutoff, describe_cutoff, revoke_scopes
from celery_safeguards.operations.storage import OperationError, Storage
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import from_datetime

COVERS = {"stamped": "Stamped tasks", "everything": "Everything"}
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
        return queryset.filter(covers_unstamped=self.value() == "everything")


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


class RevocationAdmin(BaseAdmin):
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
        return {"changelist": self.listing, "revoke": self.revoke}

    def get_queryset(self, request: HttpRequest) -> QuerySet[Revocation]:
        """Each row has the database's time as `now`, since cutoffs are on that clock."""
        alias = conf.settings().database
        now = Value(sql.clock(connections[alias]), BigIntegerField())
        return Revocation.objects.using(alias).annotate(now=now)

    @admin.display(description="Scope")
    def scope_text(self, row: Revocation) -> str:
        return printable(row.scope, 1000)

    @admin.display(description="Skips tasks created before", ordering="cutoff")
    def cutoff_text(self, row: Revocation) -> str:
        return moment(row.cutoff, vars(row)["now"])

    @admin.display(description="Covers")
    def covers(self, row: Revocation) -> str:
        return COVERS["everything" if row.covers_unstamped else "stamped"]

    def listing(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        revoke_url = may(request, "revoke_scope") and self.url("revocation_revoke")
        return self.changelist_view(request, {"title": "Revocations", "revoke_url": revoke_url})

    def revoke(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        require(request, "revoke_scope")
        is_confirmed = "confirmed" in request.POST
        form = RevokeForm(request.POST or None, is_confirmed=is_confirmed)
        if form.is_valid():
            scope, before, everything = (form.cleaned_data[name] for name in form.fields)
            try:
                cutoff = checked_cutoff(storage, [scope], before)
            except OperationError as error:
                form.add_error(None, str(error))
            else:
                if not is_confirmed:
                    # The cutoff is fixed now, to spare tasks created before the answer.
                    fixed = {"before": cutoff.isoformat(), "everything": "on" if everything else ""}
                    effect = describe_cutoff(from_datetime(cutoff), everything)
                    return self._confirm(request, storage, scope, effect, fixed)
                [sentence] = revoke_scopes(storage, [scope], cutoff, everything)
                key = revocations.key(storage.namespace, scope)
                self.record(request, CHANGE, sentence, [(key, scope)])
                messages.success(request, sentence)
                return HttpResponseRedirect(self.url("revocation_changelist"))
        return self.render(request, "revoke", "Revoke a scope", form=form)

    def _confirm(
        self, request: HttpRequest, storage: Storage, scope: str, effect: str, fixed: dict[str, str]
    ) -> HttpResponse:
        stored = search.total(search.groups(storage, Selection(storage.namespace, scope=scope)))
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
