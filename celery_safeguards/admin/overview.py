"""What is stuck, and since when."""

from collections.abc import Sequence
from typing import Any

from django.http import HttpRequest, HttpResponse

from celery_safeguards.admin.pages import PAGE_SIZE, Pages, View, may
from celery_safeguards.admin.revocations import revocation_rows
from celery_safeguards.operations.places import Places
from celery_safeguards.operations.reports import Group
from celery_safeguards.operations.status import MEANINGS, survey
from celery_safeguards.operations.wording import duration, iso

MESSAGES = "storedmessage_changelist"


def group_rows(groups: Sequence[Group], now: int) -> list[dict[str, Any]]:
    return [
        {
            **group._asdict(),
            "total": f"{group.total:,}",
            "age": duration(now - group.oldest),
            "since": iso(group.oldest),
        }
        for group in groups[:PAGE_SIZE]
    ]


class OverviewAdmin(Pages):
    def views(self) -> dict[str, View]:
        return {"changelist": self.overview}

    def overview(self, request: HttpRequest, places: Places) -> HttpResponse:
        status = survey(places, places.namespace)
        groups = group_rows(status.groups, status.now)
        for row in groups:
            row["url"] = self.url(MESSAGES, **{key: row[key] for key in ("state", "task", "queue")})
        return self.render(
            request,
            "overview",
            "Overview",
            errors=[problem.text for problem in status.problems],
            cards=[
                {
                    "state": state,
                    "meaning": meaning,
                    "total": f"{status.total(state):,}",
                    "age": oldest is not None and duration(status.now - oldest),
                    "url": self.url(MESSAGES, state=state),
                }
                for state, meaning in MEANINGS.items()
                for oldest in [status.oldest(state)]
            ],
            groups=groups,
            more_groups=len(status.groups) - len(groups),
            show_database=len(places.databases) > 1,
            elsewhere=[
                {"name": name, "total": f"{total:,}", "url": self.url(MESSAGES, namespace=name)}
                for name, total in status.elsewhere.items()
            ],
            relays=[
                {
                    "hostname": relay.hostname,
                    "queues": ", ".join(relay.capabilities.queues),
                    "age": duration(status.now - relay.seen_at),
                }
                for relay in status.relays
            ],
            may_view_revocations=may(request, "view_revocation"),
            revocations=revocation_rows(status.revocations, status.now),
        )
