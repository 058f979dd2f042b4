"""`safeguards status`."""

from argparse import ArgumentParser, Namespace
from time import monotonic, sleep

from django.core.management.base import CommandError
from django.db import Error, close_old_connections

from celery_safeguards.management import options
from celery_safeguards.management.groups import print_groups
from celery_safeguards.management.terminal import Terminal
from celery_safeguards.operations import finding
from celery_safeguards.operations.places import Places
from celery_safeguards.operations.reports import Selection
from celery_safeguards.operations.settling import Settling
from celery_safeguards.operations.status import MEANINGS, Status, survey
from celery_safeguards.operations.wording import counted, duration
from celery_safeguards.utils.text import describe
from celery_safeguards.utils.timestamps import SECOND

POLL_EVERY = 0.25


def add_status(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--check", action="store_true", help="exit with 1 if something needs a person")
    add("--wait", action="store_true", help="first wait until nothing is parked")
    add("--timeout", type=options.timeout, metavar="TIME", help="for --wait (default: 10m)")
    options.add_namespace(parser)


def status(terminal: Terminal, given: Namespace) -> None:
    """Show what is stored, the live relays and the recent revocations."""
    if given.timeout is not None and not given.wait:
        raise CommandError("--timeout needs --wait.")
    places = Places()
    namespace = options.namespace(places, given)
    finding.require_known_names(places, Selection(namespace), [])
    failure = None
    if given.wait:
        timeout = 600 * SECOND if given.timeout is None else given.timeout
        failure = _wait(terminal, Settling(places, namespace), timeout)
    found = survey(places, namespace)
    if given.json:
        terminal.json(found.as_json())
    else:
        _print(terminal, places, found)
    if failure:
        raise CommandError(failure)
    if given.check and found.problems:
        raise CommandError(" ".join(problem.text for problem in found.problems))


def _wait(terminal: Terminal, settling: Settling, timeout: int) -> str | None:
    """Returns what went wrong."""
    deadline = monotonic() + timeout / SECOND
    with terminal.progress("Waiting") as progress:
        while True:
            asked_at = monotonic()
            try:
                obstacle = settling.obstacle()
            except Error as error:
                obstacle = f"the database did not answer ({describe(error)})"
                close_old_connections()
            if obstacle is None:
                break
            # A short time-out must not fail a deploy that only has to be confirmed.
            if monotonic() >= deadline and not settling.is_clear:
                return f"Timed out after {duration(timeout)}: {obstacle}."
            progress.show(obstacle)
            sleep(max(POLL_EVERY, monotonic() - asked_at))
    if failed := settling.newly_failed():
        return f"Nothing is parked, but {counted(failed, 'message')} failed during the wait."
    return None


def _print(terminal: Terminal, places: Places, found: Status) -> None:
    terminal.table(
        ["STATE", "COUNT", "OLDEST", "MEANING"],
        (
            [state, found.total(state), duration(found.now - oldest) if oldest else "", meaning]
            for state, meaning in MEANINGS.items()
            for oldest in [found.oldest(state)]
        ),
    )
    if found.groups:
        terminal.say()
        print_groups(terminal, places, found.groups)
    if found.relays:
        terminal.say()
        terminal.table(
            ["LIVE RELAY", "SEEN", "QUEUES"],
            (
                [
                    each.hostname,
                    duration(found.now - each.seen_at),
                    ",".join(each.capabilities.queues),
                ]
                for each in found.relays
            ),
        )
    if found.revocations:
        terminal.say()
        terminal.table(
            ["REVOKED SCOPE", "CUTOFF"],
            (
                [each.scope, f"{duration(found.now - each.cutoff)} ago"]
                for each in found.revocations
            ),
        )
    terminal.say()
    for name, total in found.elsewhere.items():
        terminal.say(f"Namespace {name!r} has {counted(total, 'message')}: see --namespace.")
    for problem in found.problems:
        terminal.say(f"! {problem.text}", terminal.style.ERROR, indent="  ")
    if not found.problems:
        terminal.say("Nothing needs a person.", terminal.style.SUCCESS)
