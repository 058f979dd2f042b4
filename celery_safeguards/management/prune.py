"""`safeguards prune`."""

from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from celery_safeguards.management import options
from celery_safeguards.management.status import print_groups
from celery_safeguards.management.terminal import Terminal
from celery_safeguards.operations.formatting import counted, duration, moment
from celery_safeguards.operations.prune import Pruning
from celery_safeguards.operations.status import group_lines

MAX_SCOPES_NAMED = 10


def add_prune(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--older-than", type=options.age, required=True, metavar="AGE", help="such as 30d")
    add("--only", choices=["failed", "cutoffs", "history"], help="this kind and no other")
    add("--no-input", "--noinput", action="store_true", help="accepted for scripts; it never asks")
    options.add_dry_run(parser)
    options.add_namespace(parser)


def prune(terminal: Terminal, parsed: Namespace) -> None:
    """Delete old failed messages and cutoffs. Never a pause, or a forever cutoff."""
    storage = options.open_storage(terminal)
    now = storage.now()
    pruning = Pruning(storage, options.namespace(storage, parsed), now - parsed.older_than)
    if parsed.only in (None, "cutoffs") and storage.unreachable:
        raise CommandError("Nothing was deleted: that database's messages may need the cutoffs.")
    terminal.say(f"Pruning what dates from before {moment(pruning.until, now)}.")
    if parsed.only in (None, "failed"):
        _prune_failed(terminal, pruning, parsed.dry_run)
    if parsed.only in (None, "cutoffs"):
        _prune_cutoffs(terminal, pruning, parsed.dry_run, parsed.dry_run and parsed.only is None)
    if parsed.only == "history":  # Workers prune that, and keep it longer than most would name.
        _prune_history(terminal, pruning, parsed.dry_run)


def _prune_failed(terminal: Terminal, pruning: Pruning, is_dry_run: bool) -> None:
    snapshot = pruning.old_failed()
    if total := len(snapshot):
        lines = group_lines(snapshot.groups(), pruning.storage.now())
        print_groups(terminal, pruning.storage, lines)
        if not is_dry_run:
            with terminal.progress("Deleting failed messages", total) as progress:
                total = pruning.delete_failed(snapshot, progress.advance)
    meaning = " A deleted message cannot be replayed." if total else ""
    terminal.say(f"{_verb(is_dry_run)} {counted(total, 'failed message')}.{meaning}")


def _prune_cutoffs(
    terminal: Terminal, pruning: Pruning, is_dry_run: bool, with_failed: bool
) -> None:
    with terminal.progress("Searching for messages that need a cutoff") as progress:
        old, needed = pruning.old_cutoffs(with_failed=with_failed, advance=progress.advance)
    total, now = len(old), pruning.storage.now()
    if old:
        named = old[:MAX_SCOPES_NAMED]
        terminal.table(
            ["SCOPE", "AGE"], ([each.scope, duration(now - each.cutoff)] for each in named)
        )
        if total > len(named):
            terminal.say(f"and {total - len(named):,} more")
        if not is_dry_run:
            with terminal.progress("Deleting cutoffs", total) as progress:
                total = pruning.delete_cutoffs(old, progress.advance)
    meaning = (
        " Without its cutoff a scope is no longer revoked: an older task of it that is still in "
        "a queue, or waits in a worker for its ETA, will run."
    )
    terminal.say(f"{_verb(is_dry_run)} {counted(total, 'cutoff')}.{meaning if total else ''}")
    if needed:
        terminal.say(f"Kept {counted(needed, 'old cutoff')}, still needed to stop stored messages.")


def _prune_history(terminal: Terminal, pruning: Pruning, is_dry_run: bool) -> None:
    total = sum(pruning.old_history().values())
    if not is_dry_run:
        with terminal.progress("Deleting history", total) as progress:
            total = pruning.delete_history(progress.advance)
    terminal.say(f"{_verb(is_dry_run)} {counted(total, 'record')} of who did what.")


def _verb(is_dry_run: bool) -> str:
    return "Would delete" if is_dry_run else "Deleted"
