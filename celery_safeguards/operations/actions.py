"""Replaying and discarding. Each row is leased first, so no relay sends it meanwhile."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from celery.app.task import Context

from celery_safeguards import backends, lifecycle
from celery_safeguards.compat.serializers import non_data_backends, refusing_to_decode
from celery_safeguards.db import sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import FORMAT, Row, State, random_id
from celery_safeguards.lifecycle import Skipped
from celery_safeguards.message import Header
from celery_safeguards.models import StoredMessage
from celery_safeguards.operations import history, queries, search
from celery_safeguards.operations.formatting import counted
from celery_safeguards.operations.obstacles import Obstacles
from celery_safeguards.operations.queries import Group, Selection, Target
from celery_safeguards.operations.snapshot import Snapshot, current_rows, target_of
from celery_safeguards.operations.storage import (
    OperationError,
    Storage,
    broker_connection,
    load_tasks,
)
from celery_safeguards.utils.protocols import App, Dispatcher
from celery_safeguards.utils.text import describe

#: Is called with the rows that are done, and returns whether to go on.
Listener: TypeAlias = Callable[[Sequence[StoredMessage]], bool]

MAX_PASSES = 3
DISCARDED = Skipped("discarded", "it was discarded")


@dataclass
class Outcome:
    done: int = 0
    #: Left alone, by cause.
    busy: int = 0
    newer: int = 0
    foreign: int = 0
    running: int = 0
    bodiless: int = 0
    #: Discarded with a body that is not read here, which names the rest of the workflow.
    unread: int = 0
    has_unread_results: bool = False
    was_parked: bool = False
    is_cut_short: bool = False
    #: Why some of those that were replayed will not simply run.
    warnings: list[str] = field(default_factory=list)
    owner: int = field(default_factory=random_id)

    def left_alone(self, verb: str = "Left") -> list[str]:
        causes = {
            "being sent or changed by someone else. Try again in a moment": self.busy,
            "written by a newer release of celery_safeguards. Use that release": self.newer,
            "not known to be for this broker and database. See `status` and `adopt`": self.foreign,
            "running. Only Celery's revoke(terminate=True) stops that": self.running,
            "its arguments were not kept": self.bodiless,
        }
        return [f"{verb} {counted(n, 'message')} alone: {why}." for why, n in causes.items() if n]

    def caveats(self) -> list[str]:
        notes = [*self.warnings]
        if self.unread:
            notes.append(
                f"{counted(self.unread, 'message')} had a pickled or unreadable body: only JSON "
                "and msgpack are read here. Any later steps of their workflows stay PENDING."
            )
        if self.done and self.has_unread_results:
            notes.append(
                "Results that are not JSON or msgpack are not read here, so a task that already "
                "had a result may keep it."
            )
        if self.was_parked:
            notes.append(
                "A parked task that was back on its queue just now will be parked again. "
                "To end all tasks of a name, list it in RETIRED."
            )
        return notes


def narrowed(verb: str, selection: Selection) -> Selection:
    """Held tasks are not stuck, so they are replayed only when asked for by state or id."""
    if verb != "replay" or selection.states or selection.task_ids:
        return selection
    return replace(selection, states=[state for state in State.STORED if state != State.HELD])


def why_nothing_matches(storage: Storage, verb: str, selection: Selection) -> str:
    text = f"No message matches, so there is nothing to {verb}."
    if search.groups(storage, selection):
        return f"{text} Held messages are replayed only by their id or their state."
    if not (selection.states or selection.task_ids) and (
        others := search.groups(storage, replace(selection, states=State.ALL))
    ):
        named = ", ".join(sorted({group.state for group in others}))
        return f"{text} Some in other states do, and are covered if you name the state: {named}."
    return text


def replay(storage: Storage, snapshot: Snapshot, listener: Listener) -> Outcome:
    """Make messages due now, for a relay to send. Their counts of tries are reset."""
    outcome, obstacles = Outcome(), Obstacles(storage)
    for done in _replayed(storage, snapshot, outcome):
        history.record_tasks(storage, "replay", done)
        obstacles.add(done)
        if not listener(done):
            outcome.is_cut_short = True
            break
    outcome.warnings = obstacles.sentences()
    return outcome


def _replayed(
    storage: Storage, snapshot: Snapshot, outcome: Outcome
) -> Iterator[list[StoredMessage]]:
    for database, found in _batches(storage, snapshot.targets(), snapshot.states, outcome):
        for batch in sql.batches((row, row.size) for row in _whole(found, outcome)):
            ours = (row for row in batch if row.namespace == storage.namespace)
            steps = {row.id: row.task for row in ours if Header.load(row.marks).routes is not None}
            _require_result_backend(storage.app, set(steps.values()), outcome)
            if leased := _lease(database, [row.id for row in batch], snapshot.states, outcome):
                _reopen_workflows(storage.app, [row for row in leased if row.id in steps])
                headers = {row.id: _with_requeues_reset(row.message.header) for row in leased}
                outcome.done += database.run(lifecycle.replay, headers, outcome.owner)
                yield [row for row in batch if row.id in headers]


def _whole(rows: Sequence[StoredMessage], outcome: Outcome) -> list[StoredMessage]:
    """Those that have their message. A task that was replaced has a further row, with none."""
    whole = [row for row in rows if row.size]
    ids = {row.task_id for row in whole}
    outcome.bodiless += sum(row.task_id not in ids for row in rows)
    return whole


def _reopen_workflows(app: App, rows: Sequence[Row]) -> None:
    for row in rows:
        # An ended row is in doubt only after a replay that was killed.
        if row.state in State.ENDED or (row.state == State.FAILED and not row.in_doubt):
            request = row.message.request(app, data_only=True)
            with lifecycle.logging_errors(request, "reopen the workflow"):
                backends.reopen_workflow(app, request)


def replay_warnings(storage: Storage, snapshot: Snapshot) -> list[str]:
    obstacles, outcome = Obstacles(storage), Outcome()
    for _, rows in _batches(storage, snapshot.targets(), snapshot.states, outcome):
        obstacles.add(_whole(rows, outcome))
    return outcome.left_alone("Will leave") + obstacles.sentences()


def _with_requeues_reset(header: Header) -> str:
    header.renew_patience()
    header.misses = None
    return header.dump()


def discard(storage: Storage, snapshot: Snapshot, listener: Listener) -> Outcome:
    """End messages as REVOKED, with their workflows."""
    load_tasks(storage.app)
    unread = non_data_backends(storage.app)
    outcome, remaining = Outcome(has_unread_results=bool(unread)), snapshot.targets()
    with _task_events(storage.app) as events, refusing_to_decode(unread):
        # A parked task is on its queue during a requeue, and may then have a new row.
        for _ in range(MAX_PASSES):
            done_before = outcome.done
            outcome.busy = outcome.newer = outcome.foreign = outcome.running = 0
            for database, found in _batches(storage, remaining, snapshot.states, outcome):
                _require_result_backend(storage.app, {row.task for row in found}, outcome)
                # One by one: if this process dies, a relay sends what it had leased.
                for row in found:
                    if row.state in State.ENDED:
                        is_done = database.run(lifecycle.discard_ended, row.id)
                        outcome.done += is_done
                        outcome.bodiless += not is_done
                        remaining[target_of(row)] -= 1
                        history.record_tasks(storage, "discard", [row] * is_done)
                        if is_done and not listener([row]):
                            return replace(outcome, is_cut_short=True)
                        continue
                    for leased in _lease(database, [row.id], snapshot.states, outcome):
                        if _end(storage.app, database, leased, outcome, events):
                            history.record_tasks(storage, "discard", [row])
                        remaining[target_of(row)] -= 1
                        if not listener([row]):
                            return replace(outcome, is_cut_short=True)
            if outcome.done == done_before:
                break
    return outcome


@contextmanager
def _task_events(app: App) -> Iterator[Dispatcher]:
    """Off while the broker is away, or each task's event would wait for it."""
    with ExitStack() as cleanup:
        try:
            connection = cleanup.enter_context(broker_connection(app))
        except Exception:
            connection = None
        yield app.events.Dispatcher(
            connection, enabled=bool(connection), buffer_while_offline=False
        )


def discard_warnings(storage: Storage, found: Sequence[Group]) -> list[str]:
    return [
        f"The results of namespace {namespace!r} will be ended in this app's result backend. "
        "If that app has another, discard from there."
        for namespace in sorted({group.namespace for group in found} - {storage.namespace})
    ]


def _require_result_backend(app: App, tasks: set[str], outcome: Outcome) -> None:
    try:
        for task in tasks:
            backends.require(app, task)
    except Exception as error:
        raise OperationError(
            f"Stopped after {counted(outcome.done, 'message')}: the result backend did not answer "
            f"({describe(error)}), so whatever waits for the others would wait for ever."
        ) from error


def _end(app: App, database: Database, row: Row, outcome: Outcome, events: Dispatcher) -> bool:
    request = row.message.request(app, data_only=True)
    if row.state == State.FAILED and not row.in_doubt:
        # Its workflow and lock were ended when it failed. Twice would count a chord's part twice.
        request = Context(vars(request), args=None, chain=None, chord=None, callbacks=None)
    elif request.args is None:
        outcome.unread += 1
    done = lifecycle.finalize_rows(
        app, database, outcome.owner, [row], lambda _: (request, DISCARDED), events
    )
    outcome.done += done
    outcome.was_parked |= row.state == State.PARKED
    return bool(done)


def _batches(
    storage: Storage, targets: Counter[Target], states: Sequence[str], outcome: Outcome
) -> Iterator[tuple[Database, list[StoredMessage]]]:
    for alias, found in current_rows(storage, targets, states):
        outcome.newer += sum(row.format > FORMAT for row in found)
        readable = [row for row in found if row.format <= FORMAT]
        ours = [row for row in readable if storage.owns(alias, row.origin, row.namespace)]
        outcome.foreign += len(readable) - len(ours)
        outcome.running += sum(row.state == State.RUNNING for row in ours)
        yield storage.databases[alias], [row for row in ours if row.state != State.RUNNING]


def _lease(
    database: Database, ids: Sequence[int], states: Sequence[str], outcome: Outcome
) -> list[Row]:
    leased = database.run(lifecycle.lease, ids, outcome.owner)
    if lost := set(ids) - {row.id for row in leased}:
        outcome.busy += len(database.run(queries.messages_by_id, list(lost)))
    # Someone may have replayed a failed row since it was selected.
    changed = {row.id for row in leased if states and row.state not in states}
    if changed:
        database.run(lifecycle.release, list(changed), outcome.owner)
    return [row for row in leased if row.id not in changed]
