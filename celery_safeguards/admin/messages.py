"""The list of messages, one task's page, and the history.

Not Django's change list, which shows one queryset: these rows come from several databases.
"""

from collections import Counter
from dataclasses import replace
from urllib.parse import urlencode

from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_safeguards.admin import acting
from celery_safeguards.admin.base import PAGE_SIZE, View, may, require, say, way_back
from celery_safeguards.admin.filters import MessageFilter
from celery_safeguards.admin.history import history_rows
from celery_safeguards.admin.scopes import ScopeAdmin
from celery_safeguards.compat.django import alias_of
from celery_safeguards.db.rows import State
from celery_safeguards.message import Header
from celery_safeguards.operations import actions, explain, history, search
from celery_safeguards.operations.explain import Explanation
from celery_safeguards.operations.formatting import counted, duration, iso
from celery_safeguards.operations.reasons import explained
from celery_safeguards.operations.storage import Storage


def _allowed(request: HttpRequest) -> list[str]:
    return [verb for verb in acting.ACTIONS if may(request, f"{verb}_message")]


def _query_string(request: HttpRequest, **changes: str | None) -> str:
    query = {**request.GET.dict(), **changes}
    return "?" + urlencode({name: value for name, value in query.items() if value})


class MessageAdmin(ScopeAdmin):
    """A task is addressed by its id and not by its row, which changes at each requeue."""

    def views(self) -> dict[str, View]:
        return {
            "changelist": self.listing,
            "task": self.task,
            "scope": self.scope,
            "history": self.history,
            "act": self.act,
        }

    def listing(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        form = MessageFilter(request.GET, storage)
        context = self._matches(request, storage, form) if form.is_valid() else {}
        return self.render(
            request, "messages", "Messages", 200, errors=storage.warnings(), form=form, **context
        )

    def _matches(
        self, request: HttpRequest, storage: Storage, form: MessageFilter
    ) -> dict[str, object]:
        (selection, found), now = form.matches(), form.now
        after = form.cleaned_data["after"]
        keys = search.first_keys(storage, selection, found, PAGE_SIZE + 1, after)
        last = keys[PAGE_SIZE - 1] if len(keys) > PAGE_SIZE else None
        totals: Counter[str] = Counter()
        for group in found:
            totals[group.state] += group.total
        text = form.cleaned_data["q"].strip()
        return {
            "rows": [
                {
                    "message": row,
                    "database": alias_of(row),
                    "url": self.section_url("task", id=row.task_id),
                    "age": duration(now - row.created_at),
                    "since": iso(row.created_at),
                    "reason": explained(row.reason),
                    "next": explain.next_in_brief(row, now),
                }
                for row in search.messages(storage, keys[:PAGE_SIZE])
            ],
            "total": counted(totals.total(), "message"),
            "states": [
                (state, totals[state], _query_string(request, state=state, after=None))
                for state in State.ALL
                if totals[state] and len(totals) > 1 and not form.task_ids
            ],
            "scope": found and selection.scope,
            "scope_url": self.section_url(
                "scope", scope=selection.scope, namespace=selection.namespace
            ),
            "unknown_id_url": text and self.section_url("task", id=text),
            "show_database": len(storage.databases) > 1,
            "verbs": _allowed(request),
            "act_url": self.section_url("act") + _query_string(request, after=None),
            "first_page": after and _query_string(request, after=None),
            "next_page": last and _query_string(request, after=f"{last.created_at}_{last.id}"),
        }

    def task(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        typed = request.GET.get("id", "")
        task_ids = search.resolve_ids(storage, typed)
        if len(task_ids) > 1:
            return HttpResponseRedirect(self.section_url(q=typed))
        task_id = task_ids[0] if task_ids else search.as_celery_writes(search.task_id_in(typed))
        explanations = explain.explain(storage, task_id)
        namespace = explanations[0].row.namespace if explanations else None
        entries, now = history.of_task(storage, task_id, namespace), storage.now()
        return self.render(
            request,
            "task",
            explanations[0].row.task if explanations else "No such task",
            200 if explanations or entries else 404,
            errors=storage.warnings(),
            not_found=not explanations and explain.not_found(storage, task_id),
            stories=[self._story(request, each) for each in explanations],
            history=[history.describe(entry, now) for entry in entries],
        )

    def _story(self, request: HttpRequest, explanation: Explanation) -> dict[str, object]:
        row, may_see = explanation.row, may(request, "view_arguments")
        scopes = Header.load(row.marks).scopes or ()
        return {
            "explanation": explanation,
            "arguments": may_see and explanation.arguments,
            "error": may_see and explanation.error,
            "parent_url": self.section_url("task", id=explanation.facts.get("Parent")),
            "scopes": [
                (scope, self.section_url("scope", scope=scope, namespace=row.namespace))
                for scope in scopes
            ],
            "verbs": _allowed(request) if row.size and row.state != State.RUNNING else [],
            "act_url": self.section_url("act", namespace=row.namespace, state=row.state),
        }

    def history(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        action, before = request.GET.get("action", ""), request.GET.get("before", "")
        entries = history.recent(
            storage,
            PAGE_SIZE + 1,
            actions=[action] if action in history.PAST_TENSE else list(history.PAST_TENSE),
            before_id=int(before) if before.isdecimal() and len(before) < 19 else None,
        )
        last = entries[PAGE_SIZE - 1] if len(entries) > PAGE_SIZE else None
        return self.render(
            request,
            "history",
            "History",
            entries=history_rows(self, entries[:PAGE_SIZE], storage.now()),
            actions=history.PAST_TENSE.items(),
            first_page=before and _query_string(request, before=None),
            next_page=last and _query_string(request, before=str(last.id)),
        )

    def act(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        back = way_back(request, self.section_url() + _query_string(request))
        if request.method != "POST":  # As after a login.
            return HttpResponseRedirect(back)
        verb, _, extent = request.POST.get("action", "").partition(" ")
        if verb not in acting.ACTIONS:
            raise BadRequest("No such action.")
        require(request, f"{verb}_message")
        if "confirmed" in request.POST:
            acting.run(self, request, storage, verb)
            return HttpResponseRedirect(back)
        if not (form := MessageFilter(request.GET, storage)).is_valid():
            raise BadRequest("The filters are not valid.")
        selection, found = form.matches()
        notes = []
        if extent != "all":
            if not (task_ids := request.POST.getlist("id")):
                say(request, f"Select the messages to {verb} first.")
                return HttpResponseRedirect(back)
            selection = replace(selection, task_ids=task_ids)
        else:
            # Nobody who acts on all of a scope or a period means the tasks that are under way too.
            if selection.states == State.ALL:
                selection = replace(selection, states=())
            selection = actions.narrowed(verb, selection)
            covered = selection.states or (State.ALL if selection.task_ids else State.STORED)
            if others := sorted({group.state for group in found} - {*covered, State.SUCCEEDED}):
                notes.append(
                    f"Those that are {' or '.join(others)} are left alone. "
                    f"To {verb} them, tick them or choose their state."
                )
        if matches := acting.take(storage, selection):
            return acting.ask(self, request, storage, verb, matches, notes, back)
        if extent != "all":
            notes.append("What you chose has changed since the page was loaded.")
        say(request, " ".join([f"There is nothing to {verb}.", *notes]))
        return HttpResponseRedirect(back)
