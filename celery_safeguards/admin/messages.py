"""The list of stored messages, one task's page, and replaying and discarding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic

from django.contrib import messages
from django.contrib.admin.models import CHANGE, DELETION
from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_safeguards.admin.forms import MessageFilter
from celery_safeguards.admin.overview import MESSAGES, group_rows
from celery_safeguards.admin.pages import PAGE_SIZE, Pages, View, may, require, with_query
from celery_safeguards.db.rows import RawRow
from celery_safeguards.operations import actions, explaining, finding
from celery_safeguards.operations.places import Places
from celery_safeguards.operations.reports import Group, Selection
from celery_safeguards.operations.wording import counted, duration, iso

# One request must end before a web server gives up on it.
MOST_AT_ONCE = 10_000
MOST_SECONDS = 15


@dataclass(frozen=True)
class Action:
    run: Callable[[Places, Selection, actions.Listener], actions.Outcome]
    warnings: Callable[[Places, Sequence[Group]], list[str]]
    done: str
    flag: int
    effect: str


ACTIONS = {
    "replay": Action(
        actions.replay,
        actions.replay_warnings,
        "Replayed",
        CHANGE,
        "A relay will send each of them now, with fresh patience.",
    ),
    "discard": Action(
        actions.discard,
        actions.discard_warnings,
        "Discarded",
        DELETION,
        "They will never run: each result becomes REVOKED, and so does the rest of its workflow. "
        "This cannot be undone.",
    ),
}


def _allowed(request: HttpRequest) -> list[str]:
    return [verb for verb in ACTIONS if may(request, f"{verb}_message")]


class MessageAdmin(Pages):
    """A task is addressed by its id and not by its row, which changes at each requeue."""

    def views(self) -> dict[str, View]:
        return {"changelist": self.listing, "task": self.task, "act": self.act}

    def listing(self, request: HttpRequest, places: Places) -> HttpResponse:
        form = MessageFilter(request.GET, places)
        keys, total, now = [], 0, places.now()
        if form.is_valid():
            selection, after = form.selection(now), form.cleaned_data["after"]
            found = form.groups(selection)
            total = finding.total(found)
            keys = finding.first_keys(places, selection, found, PAGE_SIZE + 1, after)
        last = keys[PAGE_SIZE - 1] if len(keys) > PAGE_SIZE else None
        return self.render(
            request,
            "messages",
            "Messages",
            errors=places.gaps(),
            form=form,
            rows=[
                {
                    "entry": entry,
                    "url": self.url("storedmessage_task", id=entry.task_id),
                    "age": duration(now - entry.created_at),
                    "since": iso(entry.created_at),
                    "next": explaining.next_in_brief(entry, now),
                }
                for entry in finding.entries(places, keys[:PAGE_SIZE])
            ],
            total=counted(total, "message"),
            show_database=len(places.databases) > 1,
            verbs=_allowed(request),
            act_url=self.url("storedmessage_act") + with_query(request, after=None),
            first_page=request.GET.get("after") and with_query(request, after=None),
            next_page=last and with_query(request, after=f"{last.created_at}_{last.id}"),
        )

    def task(self, request: HttpRequest, places: Places) -> HttpResponse:
        task_id = request.GET.get("id", "")
        if not (explanations := explaining.explain(places, task_id)):
            errors = [explaining.absence(places, task_id), *places.gaps()]
            return self.render(request, "base", "Not stored", 404, errors=errors)
        return self.render(
            request,
            "task",
            explanations[0].entry.task,
            rows=[
                {
                    "explanation": each
                    if may(request, "view_arguments")
                    else replace(each, arguments=""),
                    "act_url": self.url(
                        "storedmessage_act", namespace=each.entry.namespace, state=each.entry.state
                    ),
                }
                for each in explanations
            ],
            verbs=_allowed(request),
        )

    def act(self, request: HttpRequest, places: Places) -> HttpResponse:
        back = self.url(MESSAGES) + with_query(request)
        if request.method != "POST":  # As after a login.
            return HttpResponseRedirect(back)
        verb, _, extent = request.POST.get("action", "").partition(" ")
        if verb not in ACTIONS:
            raise BadRequest("No such action.")
        require(request, f"{verb}_message")
        form, asked_at = MessageFilter(request.GET, places), request.POST.get("asked_at", "")
        if not form.is_valid() or not (
            asked_at == "" or (asked_at.isdecimal() and len(asked_at) < 19)
        ):
            raise BadRequest("The filters are not valid.")
        # The filters mean what they meant when the question was asked.
        until = int(asked_at or places.now())
        selection = form.selection(until).narrowed_to(until=until)
        if extent != "all" or (asked_at and "id" in request.POST):
            if not (task_ids := request.POST.getlist("id")):
                messages.warning(request, f"Select the messages to {verb} first.")
                return HttpResponseRedirect(back)
            selection = replace(selection, task_ids=task_ids)
        if not (found := actions.preview(places, verb, selection)):
            messages.warning(request, actions.why_nothing_matches(places, verb, selection))
        elif "confirmed" in request.POST:
            self._carry_out(request, places, ACTIONS[verb], selection)
        else:
            hidden = [("id", task_id) for task_id in selection.task_ids]
            return self.render(
                request,
                "confirm",
                f"{verb.capitalize()} {counted(finding.total(found), 'message')}?",
                paragraphs=[ACTIONS[verb].effect, *ACTIONS[verb].warnings(places, found)],
                groups=group_rows(found, places.now()),
                more_groups=max(len(found) - PAGE_SIZE, 0),
                hidden=[("action", request.POST["action"]), ("asked_at", str(until)), *hidden],
                verb=verb,
                cancel_url=back,
            )
        return HttpResponseRedirect(back)

    def _carry_out(
        self, request: HttpRequest, places: Places, action: Action, selection: Selection
    ) -> None:
        deadline, count = monotonic() + MOST_SECONDS, 0

        def listen(rows: Sequence[RawRow]) -> bool:
            nonlocal count
            count += len(rows)
            subjects = [(raw.task_id, f"{raw.task}[{raw.task_id}]") for raw in rows]
            self.record(request, action.flag, f"{action.done}.", subjects)
            return count < MOST_AT_ONCE and monotonic() < deadline

        outcome = action.run(places, selection, listen)
        messages.success(request, f"{action.done} {counted(outcome.done, 'message')}.")
        notes = [*outcome.left_alone(), *outcome.caveats()]
        if outcome.is_cut_short:
            notes.append(
                "That is all that one request does. For the rest, use `manage.py safeguards`."
            )
        for note in notes:
            messages.warning(request, note)
