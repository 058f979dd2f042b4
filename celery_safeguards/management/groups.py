"""What several subcommands print: groups of messages, and the databases that are left out."""

from collections.abc import Sequence

from celery_safeguards.management.terminal import Terminal
from celery_safeguards.operations.places import Places
from celery_safeguards.operations.reports import Group
from celery_safeguards.operations.status import urgency
from celery_safeguards.operations.wording import duration


def open_places(terminal: Terminal) -> Places:
    places = Places()
    for gap in places.gaps():
        terminal.remark(gap)
    return places


def print_groups(terminal: Terminal, places: Places, groups: Sequence[Group]) -> None:
    now = places.now()
    extra = extra_columns(places, groups)
    terminal.table(
        ["STATE", "COUNT", "OLDEST", *map(str.upper, extra), "QUEUE", "TASK"],
        (
            [
                *(group.state, group.total, duration(now - group.oldest)),
                *(getattr(group, column) for column in extra),
                *(group.queue, group.task),
            ]
            for group in sorted(groups, key=urgency)
        ),
        may_cut=False,
    )


def extra_columns(places: Places, groups: Sequence[Group]) -> list[str]:
    usual = {"database": places.main_alias, "namespace": places.namespace}
    return [name for name in usual if any(getattr(g, name) != usual[name] for g in groups)]
