"""`safeguards replay`, `discard` and `revoke`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace

from django.core.management.base import CommandError

from celery_safeguards.db.rows import RawRow
from celery_safeguards.management import options
from celery_safeguards.management.groups import open_places, print_groups
from celery_safeguards.management.stopping import stop_requests
from celery_safeguards.management.terminal import Terminal
from celery_safeguards.operations import actions, explaining, finding, revoking
from celery_safeguards.operations.actions import Listener, Outcome
from celery_safeguards.operations.places import Places
from celery_safeguards.operations.reports import Selection
from celery_safeguards.operations.snapshot import Snapshot
from celery_safeguards.operations.wording import counted
from celery_safeguards.utils.timestamps import from_datetime


def add_replay(parser: ArgumentParser) -> None:
    parser.add_argument("task_ids", type=options.task_id, nargs="*", metavar="TASK_ID")
    parser.add_argument("--all", action="store_true", help="no filter, on purpose")
    options.add_filters(parser)
    options.add_dry_run(parser)
    parser.add_argument("--no-input", "--noinput", action="store_true", help="ask no question")


add_discard = add_replay


def replay(terminal: Terminal, given: Namespace) -> None:
    """Send messages again now, with fresh patience."""
    places = open_places(terminal)
    selection = _selection(places, given)
    if snapshot := _preview(terminal, places, selection, "replay", given.dry_run):
        outcome = _carry_out(terminal, "Replaying", actions.replay, places, snapshot)
        terminal.say(f"Replayed {counted(outcome.done, 'message')}.")
        for warning in actions.replay_warnings(places, snapshot.groups()):
            terminal.remark(warning)
        _conclude(places, outcome)


def discard(terminal: Terminal, given: Namespace) -> None:
    """End messages as REVOKED, with their workflows, and delete them."""
    places = open_places(terminal)
    selection = _selection(places, given)
    if snapshot := _preview(terminal, places, selection, "discard", given.dry_run):
        for warning in actions.discard_warnings(places, snapshot.groups()):
            terminal.remark(warning)
        if not given.no_input:
            amount = counted(len(snapshot), "message")
            terminal.confirm(f"Discard {amount}? They will never run, and this cannot be undone.")
        outcome = _carry_out(terminal, "Discarding", actions.discard, places, snapshot)
        terminal.say(f"Discarded {counted(outcome.done, 'message')}.")
        for caveat in outcome.caveats():
            terminal.remark(caveat)
        _conclude(places, outcome)


def _selection(places: Places, given: Namespace) -> Selection:
    if not (given.task_ids or given.all or options.has_filter(given)):
        raise CommandError("Give task ids, a filter such as --state failed, or --all.")
    selection = options.selection(places, given)
    for task_id in given.task_ids:
        if not (anywhere := finding.groups(places, Selection(task_ids=[task_id]))):
            raise CommandError(f"{explaining.absence(places, task_id)} Nothing was changed.")
        if selection.namespace not in (None, *(group.namespace for group in anywhere)):
            raise CommandError(
                f"Task {task_id!r} belongs to namespace {anywhere[0].namespace!r}. "
                "Name that with --namespace. Nothing was changed."
            )
    return replace(selection, task_ids=given.task_ids)


def _preview(
    terminal: Terminal, places: Places, selection: Selection, verb: str, is_dry_run: bool
) -> Snapshot | None:
    """Print the groups of what matches, and return those very messages if they are to change."""
    taken = actions.narrowed(verb, selection)
    snapshot = None if is_dry_run else Snapshot.take(places, taken)
    found = finding.groups(places, taken) if snapshot is None else snapshot.groups()
    finding.require_known_names(places, selection, found)
    if not found:
        terminal.say(actions.why_nothing_matches(places, verb, selection))
        return None
    print_groups(terminal, places, found)
    if is_dry_run:
        terminal.say(f"Would {verb} {counted(finding.total(found), 'message')}.")
    return snapshot


def _carry_out(
    terminal: Terminal,
    doing: str,
    action: Callable[[Places, Snapshot, Listener], Outcome],
    places: Places,
    snapshot: Snapshot,
) -> Outcome:
    # Stopping between two rows: one that was left claimed would be sent.
    with stop_requests() as stop, terminal.progress(doing, len(snapshot)) as progress:

        def listen(rows: Sequence[RawRow]) -> bool:
            progress.advance(len(rows))
            return not stop.is_set()

        return action(places, snapshot, listen)


def _conclude(places: Places, outcome: Outcome) -> None:
    if outcome.is_cut_short:
        raise CommandError("Interrupted. The other messages are as they were.")
    if undone := outcome.left_alone() + places.gaps():
        raise CommandError(" ".join(undone))


def add_revoke(parser: ArgumentParser) -> None:
    parser.add_argument("scopes", nargs="+", metavar="SCOPE")
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--before",
        type=options.name,
        metavar="TIME",
        help="2030-01-31T09:30:00Z, epoch seconds or '10m ago' (default: now)",
    )
    either.add_argument("--everything", action="store_true", help="tasks with no stamp too")
    options.add_dry_run(parser)


def revoke(terminal: Terminal, given: Namespace) -> None:
    """Skip a scope's tasks that were created before a cutoff."""
    places = Places()
    cutoff = revoking.checked_cutoff(places, given.scopes, given.before or "")
    if given.dry_run:
        effect = revoking.effect(from_datetime(cutoff), given.everything)
        sentences = [f"Would revoke scope {scope!r}: {effect}" for scope in given.scopes]
    else:
        sentences = revoking.revoke(places, given.scopes, cutoff, given.everything)
    for sentence in sentences:
        terminal.say(sentence)
