"""What happens to a task next, in words."""

from celery_safeguards.compat.django import alias_of
from celery_safeguards.db import revocations
from celery_safeguards.db.capabilities import is_undecoded
from celery_safeguards.db.revocations import Cutoff
from celery_safeguards.db.rows import FORMAT, IfLost, State, stored_header
from celery_safeguards.lifecycle import REVOKED_BY_ID
from celery_safeguards.message import Message
from celery_safeguards.models import Pause, StoredMessage
from celery_safeguards.operations import fit, history, search
from celery_safeguards.operations.consumers import Consumers
from celery_safeguards.operations.formatting import command, counted, duration, moment, quoted
from celery_safeguards.operations.obstacles import Obstacles, pauses_of
from celery_safeguards.operations.reasons import explained, remedy
from celery_safeguards.operations.status import OVERDUE_AFTER
from celery_safeguards.operations.storage import Storage
from celery_safeguards.operations.story import epoch
from celery_safeguards.relay.parked import patience_left
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.timestamps import span


def next_in_brief(row: StoredMessage, now: int) -> str:
    if row.due_at is None:
        return {State.FAILED: "never", State.PAUSED: "on resume"}.get(row.state, "")
    if row.due_at > now:
        return "sending" if row.owner is not None else duration(row.due_at - now)
    return "overdue" if now - row.due_at > span(OVERDUE_AFTER) else "now"


def next_step(storage: Storage, row: StoredMessage, message: Message | None) -> list[str]:
    if row.format > FORMAT:
        return [
            f"A newer release of celery_safeguards wrote it (format {row.format}). "
            "Only that release can send, replay or discard it."
        ]
    if storage.owns(alias_of(row), row.origin, row.namespace) is False:
        return ["It is for another broker or database, so nothing here sends it. See `status`."]
    if row.state in (State.FAILED, *State.ENDED):
        return _at_rest(storage, row, message)
    if row.state == State.RUNNING:
        ends = "it starts again" if row.if_lost == IfLost.RESTART else "it fails"
        flagged = ["Its id was revoked through Celery, so it will not be retried."]
        return [f"It runs to its end. If its worker dies first, {ends}.", *flagged * row.is_revoked]
    if message is None:
        return ["Its row cannot be read, so sending it will fail. Discard it."]
    if row.is_revoked:
        return [f"It will be skipped, not run: {REVOKED_BY_ID.reason}."]
    now = storage.now()
    cutoffs = _cutoffs(storage, row)
    if reason := revocations.reason_to_skip(message.header, cutoffs):
        skipped = f"It will be skipped, not run: {explained(reason)}."
        return [skipped, *_who_revoked(storage, row, cutoffs)]
    waits = [_pause(storage, each, now) for each in pauses_of(storage, row)]
    if epoch(message.expires, now) and message.has_expired():
        return [*waits, "It has expired, so it will end as REVOKED and not run."]
    return waits or _on_its_way(storage, row, message, now)


def _at_rest(storage: Storage, row: StoredMessage, message: Message | None) -> list[str]:
    if not row.size:
        return ["Nothing. Its arguments were not kept, so it cannot be replayed."]
    if row.state == State.FAILED:
        sentences = ["Nothing happens until someone replays or discards it."]
    else:
        sentences = ["Nothing, unless someone replays it."]
    if message is None:
        return [*sentences, "Its row cannot be read, so sending it will fail. Discard it."]
    if row.state != State.REVOKED:
        sentences.append(remedy(row.reason))
    obstacles = Obstacles(storage)
    obstacles.add([row])
    sentences += [f"If it is replayed now, it {cause}" for cause in obstacles.causes()]
    return [*sentences, *_who_revoked(storage, row, _cutoffs(storage, row))]


def _cutoffs(storage: Storage, row: StoredMessage) -> dict[str, Cutoff]:
    """Those that cover it."""
    header = stored_header(row.marks, row.created_at)
    found = storage.main.run(revocations.cutoffs, row.namespace, header.scopes or ())
    return {scope: each for scope, each in found.items() if each.covers(header.stamp_for(scope))}


def _who_revoked(storage: Storage, row: StoredMessage, cutoffs: dict[str, Cutoff]) -> list[str]:
    return [
        f"Scope {quoted(scope)} was revoked {history.by_whom(entry, storage.now())}."
        for scope, cutoff in cutoffs.items()
        if (entry := history.behind_cutoff(storage, scope, cutoff.instant, row.namespace))
    ]


def _pause(storage: Storage, pause: Pause, now: int) -> str:
    scope = pause.scope
    text = f"It will not start until scope {quoted(scope)} is resumed: {command('resume', scope)}."
    if entry := history.behind_pause(storage, pause):
        return f"{text} That was paused {history.by_whom(entry, now)}."
    return text


def _on_its_way(storage: Storage, row: StoredMessage, message: Message, now: int) -> list[str]:
    live = search.live_relays(storage, row.namespace)
    has_outage = row.namespace == storage.namespace and bool(
        storage.broker_error or Consumers(storage, live).cut_off
    )
    if has_outage and row.due_at is not None:
        due = moment(row.due_at, now)
        sentences = [f"Its time to be sent is {due}, but the broker is away: see `status`."]
    else:
        sentences = [_schedule(row, now, has_relay=bool(live))]
    workers = [relay for relay in live if row.queue in relay.capabilities.queues]
    if workers:
        return _with_workers(storage.app, row, message, workers, sentences, now)
    if has_outage:
        return [*sentences, "Which workers can run it is not known until the broker is back."]
    return [*sentences, f"No live worker is known to consume queue {row.queue}. Start one."]


def _with_workers(
    app: App,
    row: StoredMessage,
    message: Message,
    workers: list[search.Relay],
    sentences: list[str],
    now: int,
) -> list[str]:
    calls = (row.shape,) if row.shape else fit.calls_of(app, message)
    able = [
        relay.hostname
        for relay in workers
        if any(relay.capabilities.can_run(row.task, row.queue, call) for call in calls)
    ]
    if able:
        verb = "may be able to decode" if is_undecoded(row.shape) else "can run"
        if calls == (None,):
            has_task = f"{counted(len(able), 'live worker')} can run this task, such as {able[0]}"
            return [*sentences, f"{has_task}. Whether its arguments fit cannot be read here."]
        return [*sentences, f"{counted(len(able), 'live worker')} {verb} it, such as {able[0]}."]
    cause = fit.why_not([relay.capabilities for relay in workers], row.task, calls[0])
    nobody = f"No live worker on queue {row.queue} can run it: {explained(cause)}."
    if row.state != State.PARKED or row.due_at is None:
        return [*sentences, nobody]
    due = max(row.due_at, now)
    fails_at = due + span(max(patience_left(message.header, due), 0))
    # In a backlog it is not sent when it is due, but an overdue one has a relay at fault.
    return [
        *(sentences if due == now else ()),
        nobody,
        f"It is sent as soon as one starts. If none does, it fails at {moment(fails_at, now)}.",
    ]


def _schedule(row: StoredMessage, now: int, has_relay: bool) -> str:
    if row.due_at is None:
        if row.state == State.PAUSED:
            return "Its scopes have been resumed, so a worker will send it in its turn."
        return "A worker has it, and will start it." if row.worker > 0 else "It waits for a worker."
    if row.owner is not None and row.due_at > now:
        rest = duration(row.due_at - now)
        return f"It is being sent now. If that has not ended in {rest}, a worker takes over."
    if not has_relay:
        due = moment(row.due_at, now)
        return f"Its time to be sent is {due}, but no worker is alive to send it."
    if next_in_brief(row, now) == "overdue":
        return (
            f"It has been due for {duration(now - row.due_at)}, and should have been sent. "
            "Check the broker and the workers' logs."
        )
    when = f"in {duration(row.due_at - now)}" if row.due_at > now else "now"
    return f"A worker sends it to queue {row.queue} {when}."
