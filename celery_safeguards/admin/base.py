"""What the pages share: permissions, addresses, errors and the log."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import django
from django.contrib import admin, messages
from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.translation import gettext

from celery_safeguards.operations.storage import OperationError, Storage, reporting_database_errors
from celery_safeguards.utils.text import readable, readable_stored

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

PAGE_SIZE = 100
MAX_SENTENCE_LENGTH = 2000
View = Callable[[HttpRequest, Storage], HttpResponse]


def may(request: HttpRequest, codename: str) -> bool:
    return request.user.has_perm(f"celery_safeguards.{codename}")


def require(request: HttpRequest, codename: str) -> None:
    if not may(request, codename):
        raise PermissionDenied


def say(request: HttpRequest, text: str, level: int = messages.WARNING) -> None:
    """At the top of the next page."""
    messages.add_message(request, level, readable(text, MAX_SENTENCE_LENGTH))


def way_back(request: HttpRequest, default: str) -> str:
    """The page on which an action began, if the request names one on this site."""
    address = request.POST.get("back") or request.GET.get("back", "")
    is_ours = address.startswith("/") and url_has_allowed_host_and_scheme(address, None)
    return address if is_ours and address.isprintable() else default


class BaseAdmin(ModelAdmin):
    view_permission = "view_storedmessage"

    def views(self) -> dict[str, View]:
        """Each view by its name, which is also its path. "changelist" is the first page."""
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        prefix = f"celery_safeguards_{self.opts.model_name}"
        return [
            path(
                "" if name == "changelist" else f"{name}/",
                self._wrap(view),
                name=f"{prefix}_{name}",
            )
            for name, view in self.views().items()
        ]

    def _wrap(self, view: View) -> Callable[..., HttpResponseBase]:
        def guarded(request: HttpRequest) -> HttpResponse:
            require(request, self.view_permission)
            try:
                with reporting_database_errors():
                    return view(request, Storage(actor=request.user.get_username()))
            except OperationError as error:
                return self.render(request, "base", "Celery safeguards", 503, errors=[error])

        wrapped = self.admin_site.admin_view(guarded)
        # Relays must see a claim at once, and no rollback can take back a task's ending.
        for alias in connections:
            wrapped = transaction.non_atomic_requests(alias)(wrapped)
        return wrapped

    def has_view_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return may(request, self.view_permission)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    has_delete_permission = has_change_permission

    def url(self, page: str, /, **query: object) -> str:
        address = reverse(f"admin:celery_safeguards_{page}", current_app=self.admin_site.name)
        return f"{address}?{urlencode(query)}" if query else address

    def section_url(self, view: str = "changelist", /, **query: object) -> str:
        return self.url(f"{self.opts.model_name}_{view}", **query)

    def render(
        self, request: HttpRequest, template: str, title: str, status: int = 200, **context: object
    ) -> HttpResponse:
        request.current_app = self.admin_site.name
        section_url = self.section_url()
        home = reverse("admin:index", current_app=self.admin_site.name)
        crumbs = [
            (gettext("Home"), home),
            (self.opts.app_config.verbose_name, f"{home}{self.opts.app_label}/"),
            (self.opts.verbose_name_plural, section_url),
        ]
        shared = {
            **self.admin_site.each_context(request),
            "opts": self.opts,
            "title": readable_stored(title, 120),
            "section_url": section_url,
            "crumbs": crumbs[:-1] if request.path == section_url else crumbs,
            "crumbs_are_a_list": django.VERSION >= (6, 1),
        }
        name = f"admin/celery_safeguards/{template}.html"
        return TemplateResponse(request, name, {**shared, **context}, status=status)

    def record(
        self, request: HttpRequest, flag: int, text: str, subjects: Iterable[tuple[str, str]]
    ) -> None:
        """Write to the admin log. Each subject is an id and a name."""
        content_type = get_content_type_for_model(self.model)
        LogEntry.objects.bulk_create(
            [
                LogEntry(
                    user_id=request.user.pk,
                    content_type_id=content_type.pk,
                    object_id=identifier,
                    object_repr=readable_stored(name, 200),
                    action_flag=flag,
                    change_message=text,
                )
                for identifier, name in subjects
            ],
            batch_size=500,
        )
