"""The options that several subcommands share, and the storage that they select from."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress

from django.core.management.base import CommandError

from celery_safeguards.db.rows import State
from celery_safeguards.management.terminal import Terminal
from celery_safeguards.operations.formatting import TIME_EXAMPLES, parse_duration, parse_time
from celery_safeguards.operations.queries import Selection
from celery_safeguards.operations.search import ambiguity, resolve_ids, task_id_in
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.text import printable, suggest


def age(text: str) -> int:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def time(text: str) -> str:
    """It stays text until the database's clock has been read."""
    try:
        parse_time(text, now=0)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return text


def timeout(text: str) -> int:
    with suppress(ValueError):
        return parse_duration(f"{float(text):f}s")
    return age(text)


def count(text: str) -> int:
    with suppress(ValueError):
        if 0 <= (number := int(text.replace(",", ""))) < 2**62:
            return number
    raise ArgumentTypeError(f"{text!r} is not a whole number of zero or more.")


def name(text: str) -> str:
    # An unset shell variable must not widen a selection to everything.
    if not text.strip():
        raise ArgumentTypeError("must not be empty.")
    return text


def task_id(text: str) -> str:
    return name(task_id_in(text))


def one_id(storage: Storage, typed: str) -> str:
    """The stored id that is meant, or else the one that was typed."""
    if len(found := resolve_ids(storage, typed)) > 1:
        raise CommandError(ambiguity(typed, found))
    return found[0] if found else printable(typed)


def _states(text: str) -> list[str]:
    states = name(text.replace(",", " ")).lower().split()
    for state in states:
        if state not in State.ALL:
            raise ArgumentTypeError(f"{state!r} is not a state. {suggest(state, State.ALL)}")
    return states


def add_namespace(parser: ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--namespace", type=name, help="another app's rows, in place of ours")
    either.add_argument("--all-namespaces", action="store_true", help="every app's rows")


def open_storage(terminal: Terminal) -> Storage:
    storage = Storage()
    for warning in storage.warnings():
        terminal.note(warning)
    return storage


def namespace(storage: Storage, parsed: Namespace) -> str | None:
    return None if parsed.all_namespaces else parsed.namespace or storage.namespace


def add_dry_run(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what would change, and stop")


def add_no_input(parser: ArgumentParser) -> None:
    parser.add_argument("--no-input", "--noinput", action="store_true", help="ask no question")


def add_filters(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("filters", "A message must pass all of them.")
    add = group.add_argument
    add("--state", type=_states, action="extend", help=f"{', '.join(State.ALL)}; can be repeated")
    add("--task", type=name, action="append", metavar="NAME", help="a full name; can be repeated")
    add("--queue", type=name, action="append", help="can be repeated")
    either = group.add_mutually_exclusive_group().add_argument
    either("--scope", type=name, help="one exact scope, like campaign:7")
    either("--skipped-by", type=name, metavar="SCOPE", help="what its revocation has skipped")
    add("--older-than", type=age, metavar="AGE", help="stored at least this long ago: 15m, 2h, 7d")
    add("--newer-than", type=age, metavar="AGE", help="stored at most this long ago")
    add(
        "--since", type=time, metavar="TIME", help=f"stored, started or ended since {TIME_EXAMPLES}"
    )
    add("--until", type=time, metavar="TIME", help="stored, started or ended by then")
    add_namespace(parser)


def has_filter(parsed: Namespace) -> bool:
    filters = ("state", "task", "queue", "scope", "skipped_by")
    times = ("older_than", "newer_than", "since", "until")
    return any(getattr(parsed, option) is not None for option in (*filters, *times))


def selection(storage: Storage, parsed: Namespace) -> Selection:
    now = storage.now()
    since, until = (
        at if at is None else parse_time(at, now) for at in (parsed.since, parsed.until)
    )
    if since is not None and until is not None and since > until:
        raise CommandError("--since is later than --until, so nothing could match.")
    return Selection(
        namespace=namespace(storage, parsed),
        states=parsed.state or ([State.REVOKED] if parsed.skipped_by else ()),
        tasks=parsed.task or (),
        queues=parsed.queue or (),
        scope=parsed.scope or parsed.skipped_by,
        is_skipped_by_scope=bool(parsed.skipped_by),
        active_since=since,
        active_until=until,
        since=None if parsed.newer_than is None else now - parsed.newer_than,
        until=None if parsed.older_than is None else now - parsed.older_than,
    )
