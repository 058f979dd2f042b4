"""Replaying and discarding: the question, and what came of the answer."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import monotonic

from django.conf import settings
from django.contrib import messages
from django.contrib.admin.models import CHANGE, DELETION
from django.core import signing
from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from celery_safeguards.admin.base import PAGE_SIZE, BaseAdmin, say
from celery_safeguards.db.rows import State
from celery_safeguards.models import StoredMessage
from celery_safeguards.operations import actions, history
from celery_safeguards.operations.formatting import counted
from celery_safeguards.operations.queries import Selection, Target
from celery_safeguards.operations.snapshot import Snapshot, current_rows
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
    warnings: Callable[[Storage, Snapshot], list[str]]
    done: str
    flag: int
    effect: str


ACTIONS = {
    "replay": Action(
        actions.replay,
        actions.replay_warnings,
        "Replayed",
        CHANGE,
        "Each is sent to its queue again now, with the same arguments.",
    ),
    "discard": Action(
        actions.discard,
        lambda storage, shown: actions.discard_warnings(storage, shown.groups()),
        "Discarded",
        DELETION,
        "They will never run: each result becomes REVOKED, and so does the rest of its workflow. "
        "One that has ended keeps its result, and loses its message and its error. "
        "This cannot be undone.",
    ),
}


def take(storage: Storage, selection: Selection) -> Snapshot:
    """One more than a request takes. A message that then leaves these states is left alone."""
    found = Snapshot.take(storage, selection, MAX_MESSAGES + 1)
    return replace(found, states=sorted({state for _, state in found.messages}))


def ask(
    pages: BaseAdmin,
    request: HttpRequest,
    storage: Storage,
    verb: str,
    matches: Snapshot,
    notes: Sequence[str],
    back: str,
) -> HttpResponse:
    now = storage.now()
    snapshot, text = _signed(verb, replace(matches, messages=matches.messages[:MAX_MESSAGES]), now)
    found = snapshot.groups()
    paragraphs = [ACTIONS[verb].effect, *notes]
    if len(snapshot) < len(matches):
        paragraphs.append(
            f"More match than one request can take: these are the oldest. {FOR_THE_REST}"
        )
    return pages.render(
        request,
        "confirm",
        f"{verb.capitalize()} {counted(len(snapshot), 'message')}?",
        paragraphs=paragraphs,
        warnings=ACTIONS[verb].warnings(storage, snapshot),
        groups=group_lines(found, now)[:PAGE_SIZE],
        more_groups=max(len(found) - PAGE_SIZE, 0),
        hidden=[("action", verb), ("snapshot", text), ("back", back)],
        verb=verb,
        confirm_url=request.path,
        cancel_url=back,
    )


def _signed(verb: str, snapshot: Snapshot, now: int) -> tuple[Snapshot, str]:
    """As much of a snapshot as fits in a request, and its text for one field of a form.

    It travels in the form, since another web process may get the answer.
    """
    allowed = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    room = min(MAX_SNAPSHOT_BYTES, allowed // 2) if allowed else MAX_SNAPSHOT_BYTES
    while True:
        content = [snapshot.messages, snapshot.states, now]
        text = signing.dumps(content, salt=f"celery_safeguards.{verb}", compress=True)
        if len(text) <= room or len(snapshot) <= 1:
            return snapshot, text
        snapshot = replace(snapshot, messages=snapshot.messages[: len(snapshot) // 2])


def _unsigned(verb: str, text: str) -> tuple[Snapshot, int]:
    try:
        found, states, asked_at = signing.loads(text, salt=f"celery_safeguards.{verb}")
    except (signing.BadSignature, ValueError):  # Release 0.1 signed no time.
        raise BadRequest("The confirmation does not say which messages it covers.") from None
    return Snapshot([(Target(*target), state) for target, state in found], states), asked_at


def run(pages: BaseAdmin, request: HttpRequest, storage: Storage, verb: str) -> None:
    """Act on a confirmation, and say what became of each message that it showed."""
    action, deadline = ACTIONS[verb], monotonic() + MAX_SECONDS
    shown, asked_at = _unsigned(verb, request.POST.get("snapshot", ""))

    def listen(rows: Sequence[StoredMessage]) -> bool:
        subjects = [(row.task_id, str(row)) for row in rows]
        pages.record(request, action.flag, f"{action.done}.", subjects)
        return monotonic() < deadline

    # A form that is sent twice must not replay a task that has run and failed again meanwhile.
    outcome = action.run(storage, _not_yet_done(storage, verb, shown, asked_at)[0], listen)
    rest, actors = _not_yet_done(storage, verb, shown, asked_at)
    earlier = max(len(shown) - len(rest) - outcome.done, 0)
    said = []
    if outcome.done or not earlier:
        said.append(f"{action.done} {counted(outcome.done, 'message')}.")
    if earlier:
        who = ", ".join(sorted(actors - {storage.actor} or actors))
        said.append(f"{counted(earlier, 'message')} had just been {action.done.lower()} by {who}.")
    if len(shown) == 1:
        url = pages.url("storedmessage_task", id=shown.messages[0][0].task_id)
        link = format_html('<a href="{}">See the task</a>', url)
    else:
        link = format_html('<a href="{}">See the history</a>', pages.url("storedmessage_history"))
    level = messages.SUCCESS if outcome.done or earlier else messages.WARNING
    messages.add_message(request, level, format_html("{} {}.", " ".join(said), link))
    notes = [*outcome.left_alone(), *_changes(storage, rest), *outcome.caveats()]
    if outcome.is_cut_short:
        notes.append(f"That is all that one request does. {FOR_THE_REST}")
    for note in notes:
        say(request, note)


def _not_yet_done(
    storage: Storage, verb: str, shown: Snapshot, since: int
) -> tuple[Snapshot, set[str]]:
    """Those that the history does not have since then, and who did this to the others."""
    ours = {(target.namespace, target.task_id) for target, _ in shown.messages}
    entries = storage.main.run(
        lambda connection: list(
            history.entries(connection)
            .filter(namespace__in={name for name, _ in ours}, action=verb, made_at__gte=since)
            .values_list("namespace", "subject", "actor")
        )
    )
    done = {(name, task_id): actor for name, task_id, actor in entries if (name, task_id) in ours}
    rest = [each for each in shown.messages if (each[0].namespace, each[0].task_id) not in done]
    return replace(shown, messages=rest), set(done.values())


def _changes(storage: Storage, rest: Snapshot) -> Iterator[str]:
    batches = current_rows(storage, rest.targets(), State.ALL)
    states = Counter(row.state for _, rows in batches for row in rows)
    # A retry has a row of its own, which the question did not show.
    states["retried, or no longer stored"] = len(rest) - states.total()
    for state, count in states.items():
        if count and state not in rest.states:
            yield f"Left {counted(count, 'message')} alone: changed meanwhile, and now {state}."
