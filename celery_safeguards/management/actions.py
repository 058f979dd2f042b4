"""`safeguards replay`, `discard` and `adopt`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace

from django.core.management.base import CommandError

from celery_safeguards.management import options
from celery_safeguards.management.status import print_groups
from celery_safeguards.management.terminal import Terminal, stop_requests
from celery_safeguards.models import StoredMessage
from celery_safeguards.operations import actions, adoption, explain, search
from celery_safeguards.operations.actions import Listener, Outcome
from celery_safeguards.operations.formatting import counted, quoted
from celery_safeguards.operations.queries import Selection
from celery_safeguards.operations.snapshot import Snapshot
from celery_safeguards.operations.status import group_lines
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.text import printable

#: Of how many messages a dry run says what would stand in their way.
MAX_FORESEEN = 10_000


def add_replay(parser: ArgumentParser) -> None:
    parser.add_argument("task_ids", type=options.task_id, nargs="*", metavar="TASK_ID")
    parser.add_argument("--all", action="store_true", help="no filter, on purpose")
    options.add_filters(parser)
    options.add_dry_run(parser)
    options.add_no_input(parser)


add_discard = add_replay


def replay(terminal: Terminal, parsed: Namespace) -> None:
    """Send messages again now, with their counts of requeues and failed sends reset."""
    storage = options.open_storage(terminal)
    selection = _selection(storage, parsed)
    if snapshot := _preview(terminal, storage, selection, "replay", parsed.dry_run):
        outcome = _run(terminal, "Replaying", actions.replay, storage, snapshot)
        terminal.say(f"Replayed {counted(outcome.done, 'message')}.")
        for warning in outcome.warnings:
            terminal.note(warning)
        _fail_if_incomplete(storage, outcome)
    elif parsed.dry_run:
        oldest = Snapshot.take(storage, actions.narrowed("replay", selection), MAX_FORESEEN)
        among = f"Of the oldest {len(oldest):,}, " if len(oldest) == MAX_FORESEEN else ""
        for warning in actions.replay_warnings(storage, oldest):
            terminal.note(among + warning)


def discard(terminal: Terminal, parsed: Namespace) -> None:
    """End messages as REVOKED, with their workflows."""
    storage = options.open_storage(terminal)
    selection = _selection(storage, parsed)
    if snapshot := _preview(terminal, storage, selection, "discard", parsed.dry_run):
        for warning in actions.discard_warnings(storage, snapshot.groups()):
            terminal.note(warning)
        if not parsed.no_input:
            amount = counted(len(snapshot), "message")
            terminal.confirm(f"Discard {amount}? They will never run, and this cannot be undone.")
        outcome = _run(terminal, "Discarding", actions.discard, storage, snapshot)
        terminal.say(f"Discarded {counted(outcome.done, 'message')}.")
        for caveat in outcome.caveats():
            terminal.note(caveat)
        _fail_if_incomplete(storage, outcome)


def _selection(storage: Storage, parsed: Namespace) -> Selection:
    if not (parsed.task_ids or parsed.all or options.has_filter(parsed)):
        raise CommandError("Give task ids, a filter such as --state failed, or --all.")
    selection = options.selection(storage, parsed)
    task_ids = [_whole_id(storage, typed) for typed in parsed.task_ids]
    for task_id in task_ids:
        if not (anywhere := search.groups(storage, Selection(task_ids=[task_id]))):
            raise CommandError(f"{explain.not_found(storage, task_id)} Nothing was changed.")
        if selection.namespace not in (None, *(group.namespace for group in anywhere)):
            raise CommandError(
                f"Task {task_id!r} belongs to namespace {anywhere[0].namespace!r}. "
                "Name that with --namespace. Nothing was changed."
            )
    return replace(selection, task_ids=task_ids)


def _whole_id(storage: Storage, typed: str) -> str:
    """Only a UUID is completed: "order-123" may be a whole id, and not mean "order-1234"."""
    task_id = options.one_id(storage, typed)
    if task_id != printable(typed) and not search.UUID.fullmatch(task_id):
        raise CommandError(
            f"No stored message has the id {quoted(typed)}. Did you mean {quoted(task_id)}? "
            "Nothing was changed."
        )
    return task_id


def _preview(
    terminal: Terminal, storage: Storage, selection: Selection, verb: str, is_dry_run: bool
) -> Snapshot | None:
    """Print the groups of what matches, and return those very messages if they are to change."""
    taken = actions.narrowed(verb, selection)
    snapshot = None if is_dry_run else Snapshot.take(storage, taken)
    found = search.groups(storage, taken) if snapshot is None else snapshot.groups()
    search.require_known_names(storage, selection, found)
    if not found:
        terminal.say(actions.why_nothing_matches(storage, verb, selection))
        return None
    print_groups(terminal, storage, group_lines(found, storage.now()))
    if is_dry_run:
        terminal.say(f"Would {verb} {counted(search.total(found), 'message')}.")
    return snapshot


def _run(
    terminal: Terminal,
    doing: str,
    action: Callable[[Storage, Snapshot, Listener], Outcome],
    storage: Storage,
    snapshot: Snapshot,
) -> Outcome:
    # Stopping between two rows: one that was left leased would be sent.
    with stop_requests() as stop, terminal.progress(doing, len(snapshot)) as progress:

        def listen(rows: Sequence[StoredMessage]) -> bool:
            progress.advance(len(rows))
            return not stop.is_set()

        return action(storage, snapshot, listen)


def _fail_if_incomplete(storage: Storage, outcome: Outcome) -> None:
    if outcome.is_cut_short:
        raise CommandError("Interrupted. The other messages are as they were.")
    if undone := outcome.left_alone() + storage.warnings():
        raise CommandError(" ".join(undone))


def add_adopt(parser: ArgumentParser) -> None:
    parser.add_argument("--delete", action="store_true", help="delete them, as on a restored copy")
    options.add_dry_run(parser)
    options.add_no_input(parser)


def adopt(terminal: Terminal, parsed: Namespace) -> None:
    """Take over the messages that were stored for another broker, which has no live worker."""
    storage = options.open_storage(terminal)
    if not (found := adoption.stranded(storage)):
        terminal.say("No message is known to be stranded.")
        return
    amount = counted(sum(each.total for each in found), "message")
    if ended := sum(each.ended for each in found):
        amount += f" and the records of {counted(ended, 'ended task')}"
    if parsed.dry_run:
        terminal.say(f"Would {'delete' if parsed.delete else 'adopt'} {amount}.")
        return
    if parsed.delete and not parsed.no_input:
        terminal.confirm(f"Delete {amount}? This cannot be undone.")
    done, action = ("Deleted", adoption.delete) if parsed.delete else ("Adopted", adoption.adopt)
    for each in found:
        action(storage, each)
    terminal.say(f"{done} {amount}.")
