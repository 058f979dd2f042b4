"""What is stuck, and since when."""

from django.http import HttpRequest, HttpResponse

from celery_safeguards.admin.base import PAGE_SIZE, BaseAdmin, View, may
from celery_safeguards.admin.history import history_rows
from celery_safeguards.db.rows import State
from celery_safeguards.operations import history
from celery_safeguards.operations.status import ALL_MEANINGS, read_status
from celery_safeguards.operations.storage import Storage

#: Of pauses, and of the history.
MAX_LINES = 5


class OverviewAdmin(BaseAdmin):
    def views(self) -> dict[str, View]:
        return {"changelist": self.overview}

    def overview(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        status, now = read_status(storage, storage.namespace), storage.now()
        groups = [*status.groups, *status.active_groups]
        return self.render(
            request,
            "overview",
            "Overview",
            errors=[problem.text for problem in status.problems],
            overview=status,
            cards=[*status.states, *status.active_states],
            ended=[(state, ALL_MEANINGS[state]) for state in State.ALL if state in State.ENDED],
            other_namespaces=status.other_namespaces.items(),
            groups=groups[:PAGE_SIZE],
            more_groups=max(len(groups) - PAGE_SIZE, 0),
            messages_url=self.url("storedmessage_changelist"),
            show_database=len(storage.databases) > 1,
            pauses=may(request, "view_pause") and status.pauses[:MAX_LINES],
            has_more_pauses=status.paused_scopes > MAX_LINES,
            revocations=may(request, "view_revocation") and status.revocations,
            entries=history_rows(self, history.recent(storage, MAX_LINES), now),
        )
