"""`safeguards pause`, `resume`, `revoke`, `unrevoke` and `status --scope`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

from django.core.management.base import CommandError

from celery_safeguards.management import options
from celery_safeguards.management.terminal import Terminal
from celery_safeguards.operations import history, search
from celery_safeguards.operations.formatting import TIME_EXAMPLES
from celery_safeguards.operations.queries import Selection
from celery_safeguards.operations.revoke import checked_cutoff, revoke_scopes
from celery_safeguards.operations.scopes import (
    ScopeStatus,
    pause_scopes,
    resume_scopes,
    unrevoke_scopes,
)
from celery_safeguards.operations.status import ALL_MEANINGS


def add_scopes(parser: ArgumentParser) -> None:
    parser.add_argument("scopes", nargs="+", metavar="SCOPE", help="exact text, like campaign:7")
    options.add_dry_run(parser)


def add_revoke(parser: ArgumentParser) -> None:
    add_scopes(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--before", type=options.name, metavar="TIME", help=f"{TIME_EXAMPLES} (default: now)")
    add("--everything", action="store_true", help="also those with no known time of creation")
    add("--forever", action="store_true", help="all of its tasks, later ones too")


def pause(terminal: Terminal, parsed: Namespace) -> None:
    """Start none of a scope's tasks until it is resumed. They wait, and lose nothing."""
    storage = options.open_storage(terminal)
    _say(terminal, pause_scopes(storage, parsed.scopes, dry_run=parsed.dry_run))


def resume(terminal: Terminal, parsed: Namespace) -> None:
    """Let a paused scope's tasks go."""
    storage = options.open_storage(terminal)
    _say(terminal, resume_scopes(storage, parsed.scopes, dry_run=parsed.dry_run))


def revoke(terminal: Terminal, parsed: Namespace) -> None:
    """Skip a scope's tasks that were created before a cutoff, or all of them forever."""
    storage = options.open_storage(terminal)
    cutoff = checked_cutoff(storage, parsed.scopes, parsed.before or "")
    sentences = revoke_scopes(
        storage, parsed.scopes, cutoff, parsed.everything, parsed.forever, dry_run=parsed.dry_run
    )
    _say(terminal, sentences)


def unrevoke(terminal: Terminal, parsed: Namespace) -> None:
    """Remove a scope's cutoff. `replay --skipped-by` then brings back what it has skipped."""
    storage = options.open_storage(terminal)
    _say(terminal, unrevoke_scopes(storage, parsed.scopes, dry_run=parsed.dry_run))


def status(terminal: Terminal, parsed: Namespace) -> None:
    if parsed.check or parsed.wait or parsed.all_namespaces:
        raise CommandError("--scope cannot go with --check, --wait or --all-namespaces.")
    storage = options.open_storage(terminal)
    search.require_known_names(storage, Selection(parsed.namespace), [])
    found, now = ScopeStatus.read(storage, parsed.scope, parsed.namespace), storage.now()
    if parsed.json:
        terminal.json(found.as_json())
        return
    terminal.table(
        ["STATE", "COUNT", "MEANING"],
        ([state, found.counts[state], meaning] for state, meaning in ALL_MEANINGS.items()),
    )
    terminal.say()
    _say(terminal, found.sentences(now))
    _say(terminal, (history.describe(entry, now) for entry in found.history))


def _say(terminal: Terminal, sentences: Iterable[str]) -> None:
    for sentence in sentences:
        terminal.say(sentence)
