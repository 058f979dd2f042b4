"""`safeguards list` and `safeguards show`."""

from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from celery_safeguards.compat.django import alias_of
from celery_safeguards.management import options
from celery_safeguards.management.status import extra_columns
from celery_safeguards.management.terminal import Terminal
from celery_safeguards.operations import explain, history, search
from celery_safeguards.operations.formatting import duration

#: Above this, one sort of all matches is quicker than merging the oldest of each group.
MAX_MERGED = 10_000


def add_list(parser: ArgumentParser) -> None:
    options.add_filters(parser)
    parser.add_argument("--limit", type=options.count, default=100, help="0 for all (default: 100)")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--json", action="store_true", help="print a JSON array")
    either.add_argument("--ids", action="store_true", help="print the task ids alone")


def list_(terminal: Terminal, parsed: Namespace) -> None:
    """List stored messages, the oldest first."""
    storage = options.open_storage(terminal)
    selection = options.selection(storage, parsed)
    if not parsed.ids:  # Those may go on to `replay`, which would repeat an ended task.
        selection = search.widened(selection)
    found = search.groups(storage, selection)
    search.require_known_names(storage, selection, found)
    if 0 < parsed.limit <= MAX_MERGED:
        keys = search.first_keys(storage, selection, found, parsed.limit)
    else:
        keys = search.all_keys(storage, selection)[: parsed.limit or None]
    rows, now, extra = search.messages(storage, keys), storage.now(), extra_columns(storage, found)
    if parsed.json:
        terminal.json_list(map(explain.as_json, rows))
    elif parsed.ids:
        for row in rows:
            terminal.say(row.task_id)
    elif keys:
        terminal.table(
            ["ID", "STATE", "AGE", "NEXT", *map(str.upper, extra), "QUEUE", "TASK", "REASON"],
            (
                [
                    *(row.task_id, row.state, duration(now - row.created_at)),
                    explain.next_in_brief(row, now),
                    *(alias_of(row) if name == "database" else row.namespace for name in extra),
                    *(row.queue, row.task, row.reason),
                ]
                for row in rows
            ),
        )
    else:
        terminal.note("No message matches.")
    if len(keys) == parsed.limit < (total := search.total(found)):
        terminal.note(f"These are the oldest {len(keys):,} of {total:,}. For all: --limit 0.")


def add_show(parser: ArgumentParser) -> None:
    parser.add_argument("task_id", type=options.task_id, metavar="TASK_ID")
    parser.add_argument(
        "--arguments", action="store_true", help="also its arguments and its error's text"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON array")


def show(terminal: Terminal, parsed: Namespace) -> None:
    """Tell a task's story, and what happens to it next."""
    storage = options.open_storage(terminal)
    task_id = options.one_id(storage, parsed.task_id)
    if not (explanations := explain.explain(storage, task_id)):
        raise CommandError(explain.not_found(storage, task_id))
    described = []
    for position, each in enumerate(explanations):
        words = {"why": each.why, "next": each.next_step}
        if parsed.arguments:
            words |= {"arguments": each.arguments, **({"error": each.error} if each.error else {})}
        entries = history.of_task(storage, task_id, each.row.namespace)
        past = {"story": each.facts, "history": list(map(history.as_json, entries))}
        described.append({**explain.as_json(each.row), **words, **past})
        if not parsed.json:
            if position:
                terminal.say()
            for name, value in {**each.facts, **words}.items():
                _say_fact(terminal, name, value)
            for entry in reversed(entries):
                _say_fact(terminal, "History", history.describe(entry, storage.now()))
    if parsed.json:
        terminal.json(described)


def _say_fact(terminal: Terminal, name: str, value: str) -> None:
    terminal.say(f"{name[0].upper() + name[1:] + ':':<14}{value}", indent=" " * 14)
