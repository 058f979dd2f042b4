"""`safeguards status`, and its table of groups, which other subcommands print too."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from time import monotonic, sleep

from django.core.management.base import CommandError
from django.db import Error, close_old_connections

from celery_safeguards.management import options, scopes
from celery_safeguards.management.terminal import Terminal
from celery_safeguards.operations import search
from celery_safeguards.operations.deploy import DeployCheck
from celery_safeguards.operations.formatting import counted, duration
from celery_safeguards.operations.queries import Group, Selection
from celery_safeguards.operations.status import GroupLine, Status, read_status
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.text import describe
from celery_safeguards.utils.timestamps import SECOND

POLL_EVERY = 0.25


def add_status(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--check", action="store_true", help="exit with 1 if something needs a person")
    add("--wait", action="store_true", help="first wait until nothing is parked")
    add("--timeout", type=options.timeout, metavar="TIME", help="for --wait (default: 10m)")
    add("--scope", type=options.name, help="count one scope's tasks, in every state")
    options.add_namespace(parser)


def status(terminal: Terminal, parsed: Namespace) -> None:
    """Show what is stored, the live workers, the pauses and the recent revocations."""
    if parsed.timeout is not None and not parsed.wait:
        raise CommandError("--timeout needs --wait.")
    if parsed.scope is not None:
        return scopes.status(terminal, parsed)
    storage = Storage()
    namespace = options.namespace(storage, parsed)
    search.require_known_names(storage, Selection(namespace), [])
    failure = None
    if parsed.wait:
        timeout = 600 * SECOND if parsed.timeout is None else parsed.timeout
        failure = _wait(terminal, DeployCheck(storage, namespace), timeout)
    found = read_status(storage, namespace)
    if parsed.json:
        terminal.json(found.as_json())
    else:
        _print(terminal, storage, found)
    if failure:
        raise CommandError(failure)
    if parsed.check and found.problems:
        raise CommandError(" ".join(problem.text for problem in found.problems))
    return None


def _wait(terminal: Terminal, check: DeployCheck, timeout: int) -> str | None:
    """Returns what went wrong."""
    deadline = monotonic() + timeout / SECOND
    with terminal.progress("Waiting") as progress:
        while True:
            asked_at = monotonic()
            try:
                obstacle = check.obstacle()
            except Error as error:
                obstacle = f"the database did not answer ({describe(error)})"
                close_old_connections()
            if obstacle is None:
                break
            # A short time-out must not fail a deploy that only has to be confirmed.
            if monotonic() >= deadline and not check.is_clear:
                return f"Timed out after {duration(timeout)}: {obstacle}."
            progress.show(obstacle)
            sleep(max(POLL_EVERY, monotonic() - asked_at))
    if failed := check.newly_failed():
        return f"Nothing is parked, but {counted(failed, 'message')} failed during the wait."
    return None


def _print(terminal: Terminal, storage: Storage, found: Status) -> None:
    terminal.table(
        ["STATE", "COUNT", "OLDEST", "MEANING"],
        (
            [line.state, line.count, line.age, line.meaning]
            for line in (*found.states, *found.active_states)
        ),
    )
    if found.groups:
        terminal.say()
        print_groups(terminal, storage, found.groups)
    if found.relays:
        terminal.say()
        terminal.table(
            ["LIVE WORKER", "SEEN", "QUEUES"],
            (
                [line.hostname, line.age, ",".join(line.queues) or "(only sends stored messages)"]
                for line in found.relays
            ),
        )
    if found.pauses:
        terminal.say()
        terminal.table(
            ["PAUSED SCOPE", "SINCE"], ([line.scope, f"{line.age} ago"] for line in found.pauses)
        )
        if more := found.paused_scopes - len(found.pauses):
            terminal.say(f"and {more:,} more")
    if found.revocations:
        terminal.say()
        terminal.table(
            ["REVOKED SCOPE", "CUTOFF"],
            (
                [line.scope, "forever" if line.forever else f"{line.age} ago"]
                for line in found.revocations
            ),
        )
    terminal.say()
    for name, total in found.other_namespaces.items():
        terminal.say(f"Namespace {name!r} has {counted(total, 'message')}: see --namespace.")
    for problem in found.problems:
        terminal.say(f"! {problem.text}", terminal.style.ERROR, indent="  ")
    if not found.problems:
        terminal.say("Nothing needs a person.", terminal.style.SUCCESS)


def print_groups(terminal: Terminal, storage: Storage, lines: Sequence[GroupLine]) -> None:
    extra = extra_columns(storage, lines)
    terminal.table(
        ["STATE", "COUNT", "OLDEST", *map(str.upper, extra), "QUEUE", "TASK"],
        (
            [
                line.state,
                line.count,
                line.age,
                *(getattr(line, name) for name in extra),
                line.queue,
                line.task,
            ]
            for line in lines
        ),
        may_cut=False,
    )


def extra_columns(storage: Storage, groups: Sequence[Group | GroupLine]) -> list[str]:
    """The database and the namespace are shown only where some are not the usual ones."""
    usual = {"database": storage.main_alias, "namespace": storage.namespace}
    return [name for name in usual if any(getattr(each, name) != usual[name] for each in groups)]
