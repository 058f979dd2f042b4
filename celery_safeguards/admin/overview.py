"""What is stuck, and since when."""

from django.http import HttpRequest, HttpResponse

from celery_safeguards.admin.base import PAGE_SIZE, BaseAdmin, View, may
from celery_safeguards.operations.status import read_status
from celery_safeguards.operations.storage import Storage


class OverviewAdmin(BaseAdmin):
    def views(self) -> dict[str, View]:
        return {"changelist": self.overview}

    def overview(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        status = read_status(storage, storage.namespace)
        return self.render(
            request,
            "overview",
            "Overview",
            errors=[problem.text for problem in status.problems],
            overview=status,
            other_namespaces=status.other_namespaces.items(),
            groups=status.groups[:PAGE_SIZE],
            more_groups=max(len(status.groups) - PAGE_SIZE, 0),
            messages_url=self.url("storedmessage_changelist"),
            show_database=len(storage.databases) > 1,
            may_view_revocations=may(request, "view_revocation"),
        )
