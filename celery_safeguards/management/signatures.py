"""`safeguards signatures`."""

import os
from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path

from django.core.management.base import CommandError

from celery_safeguards import discovery
from celery_safeguards.compat.celery import current_app
from celery_safeguards.management import options
from celery_safeguards.management.terminal import Terminal
from celery_safeguards.operations.formatting import counted
from celery_safeguards.operations.signatures import beat, changes, file, release
from celery_safeguards.operations.signatures.release import Finding, Release
from celery_safeguards.operations.storage import load_tasks
from celery_safeguards.utils.protocols import App

_SKIP_CHECKS = "CELERY_SKIP_CHECKS"


def add_signatures(parser: ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("--write", action="store_true", help="record this code's tasks in the file")
    either("--check", action="store_true", help="exit with 1 if a message would be stranded")
    parser.add_argument(
        "--file",
        type=options.name,
        default=file.DEFAULT_PATH,
        metavar="PATH",
        help=f"{file.DEFAULT_PATH} by default",
    )


def signatures(terminal: Terminal, parsed: Namespace) -> None:
    """Record the tasks in a file, or check that this code can run the recorded ones' messages."""
    path = Path(os.path.expanduser(parsed.file))
    try:
        recorded = file.read(path)
    except file.Replaceable:
        if parsed.check:
            raise
        recorded = None
    app = _load_app()
    current = release.of_app(app)
    changed = list(changes.findings(app, recorded or current, current))
    scheduled = list(beat.findings(app, [recorded or current, current]))
    if parsed.write and recorded != current:
        file.write(path, current)

    _print_blind_spots(terminal, app, current)
    for finding in sorted(changed + scheduled, key=lambda finding: finding.is_breaking):
        _print(terminal, finding)
    breaking, broken = (sum(f.is_breaking for f in found) for found in (changed, scheduled))
    tasks = counted(len(current.tasks), "task")
    if parsed.write:
        accepted = f", which accepts the {counted(breaking, 'change')} above" if breaking else ""
        wrote = f"Wrote {tasks} to {path}{accepted}. Commit it."
        terminal.say(f"{path} is up to date, with {tasks}." if recorded == current else wrote)
        if broken:
            terminal.say("--check will fail until beat's entries are put right.")
    elif breaking or broken:
        accept = " If no message can be affected, or you have seen to it, accept with --write."
        raise CommandError(
            f"{counted(breaking + broken, 'problem')} found.{accept if breaking else ''}"
        )
    elif recorded == current:
        terminal.say(f"{path} is up to date, with {tasks}.")
    else:
        terminal.say(f"The changes are safe, but {path} is out of date. Update it with --write.")


def _load_app() -> App:
    if not discovery.has_app() and len(modules := discovery.modules_with_step()) == 1:
        import_module(modules[0])
    if not discovery.has_app():
        raise CommandError(
            "Django has not imported your Celery app, so its tasks and routes are unknown. "
            "Import its module in your project's __init__.py."
        )
    app = current_app()
    # Celery would run Django's system checks, which may need a database.
    before = os.environ.get(_SKIP_CHECKS)
    os.environ[_SKIP_CHECKS] = before or "1"
    try:
        load_tasks(app)
    finally:
        if before is None:
            del os.environ[_SKIP_CHECKS]
    return app


def _print_blind_spots(terminal: Terminal, app: App, current: Release) -> None:
    hiding = changes.hiding_changes(app, current)
    unrouted = sorted(name for name, task in current.tasks.items() if task.queue is None)
    for names, why in (
        (hiding, "**kwargs, or no check of arguments, hides changes from the worker"),
        (unrouted, "the router raised for a call with no arguments, so the queue is not checked"),
    ):
        if names:
            terminal.say(f"In {len(names):,} of {counted(len(current.tasks), 'task')}, {why}:")
            for name in names:
                terminal.say(f"  {name}")
            terminal.say()


def _print(terminal: Terminal, finding: Finding) -> None:
    if finding.is_breaking:
        terminal.say(f"! {finding.change}", terminal.style.ERROR, indent="  ")
    else:
        terminal.say(finding.change, indent="  ")
    for line in (finding.effect, *finding.remedies):
        terminal.say(f"  {line}", indent="  ")
    terminal.say()
