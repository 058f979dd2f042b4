"""`safeguards list` and `safeguards show`."""

from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from celery_safeguards.management import options
from celery_safeguards.management.groups import extra_columns, open_places
from celery_safeguards.management.terminal import Terminal
from celery_safeguards.operations import explaining, finding
from celery_safeguards.operations.wording import duration

#: Above this, one sort of all matches is quicker than merging the heads of their groups.
MOST_MERGED = 10_000


def add_list(parser: ArgumentParser) -> None:
    options.add_filters(parser)
    parser.add_argument("--limit", type=options.count, default=100, help="0 for all (default: 100)")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--json", action="store_true", help="print a JSON array")
    either.add_argument("--ids", action="store_true", help="print the task ids alone")


def list_(terminal: Terminal, given: Namespace) -> None:
    """List stored messages, the oldest first."""
    places = open_places(terminal)
    selection = options.selection(places, given)
    found = finding.groups(places, selection)
    finding.require_known_names(places, selection, found)
    if 0 < given.limit <= MOST_MERGED:
        keys = finding.first_keys(places, selection, found, given.limit)
    else:
        keys = finding.all_keys(places, selection)[: given.limit or None]
    entries, now, extra = finding.entries(places, keys), places.now(), extra_columns(places, found)
    if given.json:
        terminal.json_list(map(explaining.as_json, entries))
    elif given.ids:
        for entry in entries:
            terminal.say(entry.task_id)
    elif keys:
        terminal.table(
            ["ID", "STATE", "AGE", "NEXT", *map(str.upper, extra), "QUEUE", "TASK", "REASON"],
            (
                [
                    *(entry.task_id, entry.state, duration(now - entry.created_at)),
                    explaining.next_in_brief(entry, now),
                    *(getattr(entry, column) for column in extra),
                    *(entry.queue, entry.task, entry.reason),
                ]
                for entry in entries
            ),
        )
    else:
        terminal.remark("No message matches.")
    if len(keys) == given.limit < (total := finding.total(found)):
        terminal.remark(f"These are the oldest {len(keys):,} of {total:,}. For all: --limit 0.")


def add_show(parser: ArgumentParser) -> None:
    parser.add_argument("task_id", type=options.task_id, metavar="TASK_ID")
    parser.add_argument("--arguments", action="store_true", help="also print its arguments")
    parser.add_argument("--json", action="store_true", help="print a JSON array")


def show(terminal: Terminal, given: Namespace) -> None:
    """Say why a task is stored, and what happens to it next."""
    places = open_places(terminal)
    explanations = explaining.explain(places, given.task_id)
    if not explanations:
        raise CommandError(explaining.absence(places, given.task_id))
    described = []
    for position, each in enumerate(explanations):
        words = {"why": each.why, "next": each.next_step}
        if given.arguments:
            words["arguments"] = each.arguments
        described.append({**explaining.as_json(each.entry), **words})
        if not given.json:
            if position:
                terminal.say()
            for name, value in {**each.facts, **words}.items():
                terminal.say(f"{name[0].upper() + name[1:] + ':':<14}{value}", indent=" " * 14)
    if given.json:
        terminal.json(described)
