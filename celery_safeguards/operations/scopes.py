"""A scope's tasks, and pausing, resuming and unrevoking it, with what came of it in words."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from celery_safeguards.db import pauses, revocations, scope_index
from celery_safeguards.db.revocations import FOREVER, Cutoff
from celery_safeguards.db.rows import State
from celery_safeguards.models import HistoryEntry, Pause
from celery_safeguards.operations import history, queries, search
from celery_safeguards.operations.formatting import command, counted, iso, moment, quoted
from celery_safeguards.operations.queries import Selection
from celery_safeguards.operations.storage import OperationError, Storage
from celery_safeguards.revocation import pausing
from celery_safeguards.scopes import validated
from celery_safeguards.utils.timestamps import to_datetime

#: With `failed`, since a replay would meet the cutoff or the pause.
_NOT_STARTED = (*State.STORED, State.PAUSED, State.QUEUED)


def checked(scopes: Sequence[str]) -> list[str]:
    """Each scope once. Refuses what `revoke` and `pause` would."""
    try:
        return list(dict.fromkeys(map(validated, scopes)))
    except ValueError as error:
        raise OperationError(str(error)) from None


def count_by_state(storage: Storage, scope: str, namespace: str | None = None) -> dict[str, int]:
    """Every state that users see, with 0 where it has no task."""
    selection = Selection(namespace or storage.namespace, State.ALL, scope=scope)
    totals = Counter(dict.fromkeys(State.ALL, 0))
    for database in storage.databases.values():
        totals.update(database.run(queries.count_by_state, selection))
    return dict(totals)


def covered(
    storage: Storage, scope: str, cutoff: int | None = None, everything: bool = False
) -> int:
    """How many tasks that have yet to start a cutoff covers. None is a pause, or forever."""
    selection = Selection(storage.namespace, _NOT_STARTED, scope=scope)
    if cutoff is None:
        return _count(storage, selection)
    return sum(
        database.run(queries.count_covered, selection, scope, Cutoff(cutoff, everything))
        for database in storage.databases.values()
    )


def _count(storage: Storage, selection: Selection) -> int:
    return search.total(search.groups(storage, selection))


def skipped_by(storage: Storage, scope: str) -> Selection:
    """The tasks that the scope's revocations have skipped, as long as their rows are kept."""
    return Selection(storage.namespace, [State.REVOKED], scope=scope, is_skipped_by_scope=True)


def describe_coverage(count: int) -> str:
    if count:
        return f"That covers {counted(count, 'task')} now."
    return "That covers no task now. If you expected some, check the scope's spelling."


def paused_scopes(storage: Storage) -> list[Pause]:
    """This app's, the oldest first. Each has its `scope`, and `made_at`."""
    return storage.main.run(queries.pauses, storage.namespace)


def is_paused(storage: Storage, scope: str, namespace: str | None = None) -> bool:
    return bool(storage.main.run(pauses.paused, namespace or storage.namespace, [scope]))


def cutoff_of(storage: Storage, scope: str, namespace: str | None = None) -> Cutoff | None:
    return storage.main.run(revocations.cutoffs, namespace or storage.namespace, [scope]).get(scope)


@dataclass(frozen=True)
class ScopeStatus:
    scope: str
    namespace: str
    counts: dict[str, int]
    pause: Pause | None
    cutoff: Cutoff | None
    #: The latest first.
    history: list[HistoryEntry]

    @classmethod
    def read(cls, storage: Storage, scope: str, namespace: str | None = None) -> "ScopeStatus":
        [scope], namespace = checked([scope]), namespace or storage.namespace
        in_force = storage.main.run(queries.pauses, namespace, [scope_index.key(namespace, scope)])
        return cls(
            scope,
            namespace,
            counts=count_by_state(storage, scope, namespace),
            pause=next(iter(in_force), None),
            cutoff=cutoff_of(storage, scope, namespace),
            history=history.of_scope(storage, scope, namespace),
        )

    @property
    def pending(self) -> int:
        return sum(self.counts[state] for state in State.PENDING)

    def sentences(self, now: int) -> list[str]:
        name = f"Scope {quoted(self.scope)}"
        found = [f"{name} has {counted(self.pending, 'pending task')}."]
        if not any(self.counts.values()):
            found = [f"{name} has no task on record. If you expected some, check its spelling."]
        if self.pause:
            found.append(f"It has been paused since {moment(self.pause.made_at, now)}.")
        if self.cutoff:
            found.append(f"It is revoked {history.extent(self.cutoff.instant)}.")
        return found

    def as_json(self) -> dict[str, object]:
        return {
            **self.counts,
            "pending": self.pending,
            "scope": self.scope,
            "namespace": self.namespace,
            "paused_at": self.pause and iso(self.pause.made_at),
            "cutoff": self.cutoff and iso(self.cutoff.instant),
            "forever": bool(self.cutoff and self.cutoff.instant == FOREVER),
            "history": list(map(history.as_json, self.history)),
        }


def pause_scopes(storage: Storage, scopes: Sequence[str], *, dry_run: bool = False) -> list[str]:
    """Returns a sentence for each scope, as do the next two."""
    scopes = checked(scopes)
    already = set(storage.main.run(pauses.paused, storage.namespace, scopes))
    if not dry_run and (new := [scope for scope in scopes if scope not in already]):
        pausing.pause(*new)
        history.record_scopes(storage, "pause", new)
    return [
        (
            f"Scope {quoted(scope)} is paused already. "
            if scope in already
            else f"{'Would pause' if dry_run else 'Paused'} scope {quoted(scope)}: "
            "none of its tasks starts until it is resumed. "
        )
        + describe_coverage(covered(storage, scope))
        for scope in scopes
    ]


def resume_scopes(storage: Storage, scopes: Sequence[str], *, dry_run: bool = False) -> list[str]:
    scopes = checked(scopes)
    paused = storage.main.run(pauses.paused, storage.namespace, scopes)
    # Before the resume, after which the count falls at once.
    waiting = {
        scope: _count(storage, Selection(storage.namespace, [State.PAUSED], scope=scope))
        for scope in paused
    }
    if paused and not dry_run:
        pausing.resume(*paused)
        history.record_scopes(storage, "resume", paused)
    return [
        f"{'Would resume' if dry_run else 'Resumed'} scope {quoted(scope)}, "
        f"with {counted(waiting[scope], 'paused task')}."
        if scope in waiting
        else f"Scope {quoted(scope)} is not paused, so there is nothing to resume."
        for scope in scopes
    ]


def unrevoke_scopes(storage: Storage, scopes: Sequence[str], *, dry_run: bool = False) -> list[str]:
    sentences = []
    for scope in checked(scopes):
        if not (cutoff := cutoff_of(storage, scope)):
            sentences.append(f"Scope {quoted(scope)} is not revoked, so there is nothing to undo.")
            continue
        written_at = storage.main.run(revocations.written_at, storage.namespace, scope)
        if not dry_run and storage.main.run(revocations.remove, storage.namespace, scope):
            history.record_scopes(storage, "unrevoke", [scope])
        text = (
            f"{'Would unrevoke' if dry_run else 'Unrevoked'} scope {quoted(scope)}, which was "
            f"revoked {history.extent(cutoff.instant)}: its tasks are no longer skipped."
        )
        sentences.append(text + _way_back(storage, scope, written_at))
    return sentences


def _way_back(storage: Storage, scope: str, written_at: int) -> str:
    """What earlier revocations skipped may have been rebuilt since, and would then run twice."""
    selection = skipped_by(storage, scope)
    total, latest = (
        _count(storage, each) for each in (selection, replace(selection, active_since=written_at))
    )
    if not total:
        return ""
    if latest == total:
        way = command("replay --skipped-by", scope)
        return f" It has skipped {counted(total, 'task')}. To bring those back: {way}."
    since = to_datetime(written_at).isoformat()
    return (
        f" Its last revocation has skipped {counted(latest, 'task')}, and earlier ones "
        f"{total - latest:,}. To bring back the last one's: "
        f"{command(f'replay --since {since} --skipped-by', scope)}."
    )
