"""`safeguards prune`."""

from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from celery_safeguards.management import options
from celery_safeguards.management.groups import open_places, print_groups
from celery_safeguards.management.terminal import Terminal
from celery_safeguards.operations.pruning import Pruning
from celery_safeguards.operations.wording import counted, duration, moment

MOST_SCOPES_NAMED = 10


def add_prune(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--older-than", type=options.age, required=True, metavar="AGE", help="such as 30d")
    add("--only", choices=["failed", "cutoffs"], help="leave the other kind alone")
    add("--no-input", "--noinput", action="store_true", help="accepted for scripts; it never asks")
    options.add_dry_run(parser)
    options.add_namespace(parser)


def prune(terminal: Terminal, given: Namespace) -> None:
    """Delete old failed messages and old cutoffs. Never a waiting, held or parked message."""
    places = open_places(terminal)
    now = places.now()
    pruning = Pruning(places, options.namespace(places, given), now - given.older_than)
    if given.only != "failed" and places.unreachable:
        raise CommandError("Nothing was deleted: that database's messages may need the cutoffs.")
    terminal.say(f"Pruning what dates from before {moment(pruning.until, now)}.")
    if given.only != "cutoffs":
        _prune_failed(terminal, pruning, given.dry_run)
    if given.only != "failed":
        _prune_cutoffs(terminal, pruning, given.dry_run, given.dry_run and given.only is None)


def _prune_failed(terminal: Terminal, pruning: Pruning, is_dry_run: bool) -> None:
    snapshot = pruning.old_failed()
    if total := len(snapshot):
        print_groups(terminal, pruning.places, snapshot.groups())
        if not is_dry_run:
            with terminal.progress("Deleting failed messages", total) as progress:
                total = pruning.delete_failed(snapshot, progress.advance)
    meaning = " A deleted message cannot be replayed." if total else ""
    terminal.say(f"{_verb(is_dry_run)} {counted(total, 'failed message')}.{meaning}")


def _prune_cutoffs(
    terminal: Terminal, pruning: Pruning, is_dry_run: bool, with_failed: bool
) -> None:
    with terminal.progress("Looking for messages that need a cutoff") as progress:
        old, needed = pruning.old_cutoffs(with_failed=with_failed, advance=progress.advance)
    total, now = len(old), pruning.places.now()
    if old:
        named = old[:MOST_SCOPES_NAMED]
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


def _verb(is_dry_run: bool) -> str:
    return "Would delete" if is_dry_run else "Deleted"
