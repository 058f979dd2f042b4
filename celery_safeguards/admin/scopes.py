"""A scope's page, and what the actions on a scope share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from django.contrib import messages
from django.contrib.admin.models import CHANGE
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_safeguards.admin.base import BaseAdmin, may, say
from celery_safeguards.db import revocations
from celery_safeguards.db.revocations import FOREVER
from celery_safeguards.operations import history, scopes, search
from celery_safeguards.operations.formatting import moment
from celery_safeguards.operations.revoke import describe_cutoff
from celery_safeguards.operations.storage import OperationError, Storage
from celery_safeguards.utils.text import printable

#: Each action's section, and its permission.
_ACTIONS = {
    "pause": ("pause", "pause_scope"),
    "resume": ("pause", "pause_scope"),
    "revoke": ("revocation", "revoke_scope"),
    "unrevoke": ("revocation", "revoke_scope"),
}


class ScopeAdmin(BaseAdmin):
    """Each section that links to scopes has their page, under its own permission.

    Links and confirmations have the scope in their address: a form would change its line breaks.
    """

    def scope(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        namespace = printable(request.GET.get("namespace") or storage.namespace)
        try:
            status = scopes.ScopeStatus.read(storage, request.GET.get("scope", ""), namespace)
        except OperationError as error:
            return self.render(request, "base", "No such scope", 404, errors=[error])
        scope, cutoff = status.scope, may(request, "view_revocation") and status.cutoff
        skipped = replace(scopes.skipped_by(storage, scope), namespace=namespace)
        verbs = ["resume" if status.pause else "pause", "revoke", *(["unrevoke"] if cutoff else [])]
        may_list, now = may(request, "view_storedmessage"), storage.now()
        section = self.opts.model_name
        list_url = self.url("storedmessage_changelist", scope=scope, namespace=namespace)
        return self.render(
            request,
            "scope",
            "Scope",
            errors=storage.warnings(),
            scope=scope,
            paused_since=status.pause and moment(status.pause.made_at, now),
            revocation=cutoff
            and describe_cutoff(cutoff.instant, cutoff.covers_unstamped, cutoff.instant == FOREVER),
            counts=[(state, count) for state, count in status.counts.items() if count],
            skipped=search.total(search.groups(storage, skipped)),
            list_url=may_list and list_url,
            history=[history.describe(entry, now) for entry in status.history if may_list],
            actions=[
                (verb, self.url(f"{_ACTIONS[verb][0]}_{verb}", scope=scope, section=section))
                for verb in verbs
                if namespace == storage.namespace and self._may(request, verb)
            ],
        )

    @staticmethod
    def _may(request: HttpRequest, verb: str) -> bool:
        section, codename = _ACTIONS[verb]
        return may(request, f"view_{section}") and may(request, codename)

    def cancel_url(self, request: HttpRequest) -> str:
        """The page with the link that began an action."""
        scope, section = request.GET.get("scope"), request.GET.get("section")
        if scope and section in ("storedmessage", "pause", "revocation"):
            return self.url(f"{section}_scope", scope=scope)
        return self.section_url()

    def ask(
        self,
        request: HttpRequest,
        verb: str,
        scope: str,
        paragraphs: Sequence[str],
        *,
        warnings: Sequence[str] = (),
        hidden: Mapping[str, object] | None = None,
        cancel_url: str = "",
    ) -> HttpResponse:
        return self.render(
            request,
            "confirm",
            f"{verb.capitalize()} this scope?",
            scope=scope,
            paragraphs=paragraphs,
            warnings=warnings,
            hidden=(hidden or {}).items(),
            verb=verb,
            confirm_url=self.section_url(verb, scope=scope),
            cancel_url=cancel_url or self.cancel_url(request),
        )

    def report(
        self, request: HttpRequest, storage: Storage, scope: str, sentence: str
    ) -> HttpResponse:
        self.record(request, CHANGE, sentence, [(revocations.key(storage.namespace, scope), scope)])
        say(request, sentence, messages.SUCCESS)
        return HttpResponseRedirect(self.section_url("scope", scope=scope))
