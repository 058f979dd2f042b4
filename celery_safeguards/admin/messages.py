"""The list of stored messages, one task's page, and replaying and discarding.

Not Django's change list, which shows one queryset: these rows come from several databases.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from urllib.parse import urlencode

from django.conf import settings
from django.contrib import messages
from django.contrib.admin.models import CHANGE, DELETION
from django.core import signing
from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_safeguards.admin.base import PAGE_SIZE, BaseAdmin, View, may, require
from celery_safeguards.admin.forms import MessageFilter
from celery_safeguards.compat.django import alias_of
from celery_safeguards.models import StoredMessage
from celery_safeguards.operations import actions, explain, search
from celery_safeguards.operations.formatting import counted, duration, iso
from celery_safeguards.operations.queries import Group, Target
from celery_safeguards.operations.snapshot import Snapshot
from celery_safeguards.operations.status import group_lines
from celery_safeguards.operations.storage import Storage

# One request must end before a web server gives up on it.
MAX_MESSAGES = 10_000
MAX_SECONDS = 15
#: Below the 1 MB that nginx allows a request by default.
MAX_SNAPSHOT_BYTES = 900_000
FOR_THE_REST = "For the rest, repeat this or use `manage.py safeguards`."


@dataclass(frozen=True)
class Action:
    run: Callable[[Storage, Snapshot, actions.Listener], actions.Outcome]
    warnings: Callable[[Storage, Sequence[Group]], list[str]]
    done: str
    flag: int
    effect: str


ACTIONS = {
    "replay": Action(
        actions.replay,
        actions.replay_warnings,
        "Replayed",
        CHANGE,
        "A relay will send each of them now, with its count of requeues reset.",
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


def _query_string(request: HttpRequest, **changes: str | None) -> str:
    query = {**request.GET.dict(), **changes}
    return "?" + urlencode({name: value for name, value in query.items() if value})


def _signed(verb: str, snapshot: Snapshot) -> tuple[Snapshot, str]:
    """As much of a snapshot as fits in a request, and its text for one field of a form.

    It travels in the form, since another web process may get the answer.
    """
    allowed = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    room = min(MAX_SNAPSHOT_BYTES, allowed // 2) if allowed else MAX_SNAPSHOT_BYTES
    while True:
        content = [snapshot.messages, snapshot.states]
        text = signing.dumps(content, salt=f"celery_safeguards.{verb}", compress=True)
        if len(text) <= room or len(snapshot) <= 1:
            return snapshot, text
        snapshot = replace(snapshot, messages=snapshot.messages[: len(snapshot) // 2])


def _unsigned(verb: str, text: str) -> Snapshot:
    try:
        found, states = signing.loads(text, salt=f"celery_safeguards.{verb}")
    except signing.BadSignature:
        raise BadRequest("The confirmation does not say which messages it covers.") from None
    return Snapshot([(Target(*target), state) for target, state in found], states)


class MessageAdmin(BaseAdmin):
    """A task is addressed by its id and not by its row, which changes at each requeue."""

    def views(self) -> dict[str, View]:
        return {"changelist": self.listing, "task": self.task, "act": self.act}

    def listing(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        form = MessageFilter(request.GET, storage)
        keys, total, now = [], 0, storage.now()
        if form.is_valid():
            selection, after = form.selection(now), form.cleaned_data["after"]
            found = form.groups(selection)
            total = search.total(found)
            keys = search.first_keys(storage, selection, found, PAGE_SIZE + 1, after)
        last = keys[PAGE_SIZE - 1] if len(keys) > PAGE_SIZE else None
        return self.render(
            request,
            "messages",
            "Messages",
            errors=storage.warnings(),
            form=form,
            rows=[
                {
                    "message": row,
                    "database": alias_of(row),
                    "url": self.url("storedmessage_task", id=row.task_id),
                    "age": duration(now - row.created_at),
                    "since": iso(row.created_at),
                    "next": explain.next_in_brief(row, now),
                }
                for row in search.messages(storage, keys[:PAGE_SIZE])
            ],
            total=counted(total, "message"),
            show_database=len(storage.databases) > 1,
            verbs=_allowed(request),
            act_url=self.url("storedmessage_act") + _query_string(request, after=None),
            first_page=request.GET.get("after") and _query_string(request, after=None),
            next_page=last and _query_string(request, after=f"{last.created_at}_{last.id}"),
        )

    def task(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        task_id = request.GET.get("id", "")
        if not (explanations := explain.explain(storage, task_id)):
            errors = [explain.not_found(storage, task_id), *storage.warnings()]
            return self.render(request, "base", "Not stored", 404, errors=errors)
        return self.render(
            request,
            "task",
            explanations[0].row.task,
            rows=[
                {
                    "explanation": each
                    if may(request, "view_arguments")
                    else replace(each, arguments=""),
                    "act_url": self.url(
                        "storedmessage_act", namespace=each.row.namespace, state=each.row.state
                    ),
                }
                for each in explanations
            ],
            verbs=_allowed(request),
        )

    def act(self, request: HttpRequest, storage: Storage) -> HttpResponse:
        back = self.url("storedmessage_changelist") + _query_string(request)
        if request.method != "POST":  # As after a login.
            return HttpResponseRedirect(back)
        verb, _, extent = request.POST.get("action", "").partition(" ")
        if verb not in ACTIONS:
            raise BadRequest("No such action.")
        require(request, f"{verb}_message")
        if "confirmed" in request.POST:
            snapshot = _unsigned(verb, request.POST.get("snapshot", ""))
            self._run(request, storage, ACTIONS[verb], snapshot)
            return HttpResponseRedirect(back)
        if not (form := MessageFilter(request.GET, storage)).is_valid():
            raise BadRequest("The filters are not valid.")
        selection = form.selection(storage.now())
        if extent != "all":
            if not (task_ids := request.POST.getlist("id")):
                messages.warning(request, f"Select the messages to {verb} first.")
                return HttpResponseRedirect(back)
            selection = replace(selection, task_ids=task_ids)
        if matches := Snapshot.take(storage, actions.narrowed(verb, selection), MAX_MESSAGES + 1):
            return self._ask(request, storage, verb, matches, back)
        messages.warning(request, actions.why_nothing_matches(storage, verb, selection))
        return HttpResponseRedirect(back)

    def _ask(
        self, request: HttpRequest, storage: Storage, verb: str, matches: Snapshot, back: str
    ) -> HttpResponse:
        snapshot, text = _signed(verb, replace(matches, messages=matches.messages[:MAX_MESSAGES]))
        found = snapshot.groups()
        paragraphs = [ACTIONS[verb].effect, *ACTIONS[verb].warnings(storage, found)]
        if len(snapshot) < len(matches):
            paragraphs.append(
                f"More match than one request can take: these are the oldest. {FOR_THE_REST}"
            )
        return self.render(
            request,
            "confirm",
            f"{verb.capitalize()} {counted(len(snapshot), 'message')}?",
            paragraphs=paragraphs,
            groups=group_lines(found, storage.now())[:PAGE_SIZE],
            more_groups=max(len(found) - PAGE_SIZE, 0),
            hidden=[("action", verb), ("snapshot", text)],
            verb=verb,
            cancel_url=back,
        )

    def _run(
        self, request: HttpRequest, storage: Storage, action: Action, snapshot: Snapshot
    ) -> None:
        deadline = monotonic() + MAX_SECONDS

        def listen(rows: Sequence[StoredMessage]) -> bool:
            subjects = [(row.task_id, str(row)) for row in rows]
            self.record(request, action.flag, f"{action.done}.", subjects)
            return monotonic() < deadline

        outcome = action.run(storage, snapshot, listen)
        messages.success(request, f"{action.done} {counted(outcome.done, 'message')}.")
        notes = [*outcome.left_alone(), *outcome.caveats()]
        if outcome.is_cut_short:
            notes.append(f"That is all that one request does. {FOR_THE_REST}")
        for note in notes:
            messages.warning(request, note)
