"""What `ALL_TASKS` finds in a project's calls: a log line for each, and with "warn" a summary.

The first process prints the summary when it exits. Those that it starts, such as the workers of a
parallel test run, leave their findings in a folder that an environment variable names.
"""

import atexit
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from shutil import rmtree
from tempfile import gettempdir
from uuid import uuid4

from celery_safeguards.utils import log
from celery_safeguards.utils.calls import raise_if_interrupt
from celery_safeguards.utils.text import digest, printable

FOLDER_VARIABLE = "CELERY_SAFEGUARDS_FINDINGS"
MAX_FINDINGS = 10_000
MAX_LENGTH = 2000


class Kind(Enum):
    """Each with what would happen and what to do, in the summary's order."""

    WAITED_FOR = (
        "Its result was waited for in that transaction, which would raise with ALL_TASKS=True. "
        "Wait after the commit, or send it in `with immediately():`."
    )
    ROLLED_BACK = (
        "Its transaction rolled back, so with ALL_TASKS=True it would not have been sent. If it "
        "must be, send it in `with immediately():`."
    )
    CALLBACK = (
        "A crash just after the commit loses it. With ALL_TASKS=True or @safe_task, make the call "
        "in the transaction, without on_commit: it then waits for the commit, and is durable."
    )
    BASE_CLASS = (
        "A crash just after the commit loses its tasks. With ALL_TASKS=True, remove on_commit from "
        "that method: its tasks then wait for the commit, and are durable."
    )
    IN_TRANSACTION = "With ALL_TASKS=True it would wait for the commit."
    ON_COMMIT_METHOD = (
        "A crash just after the commit loses it. With ALL_TASKS=True it is durable, with no edit."
    )


_found: dict[tuple[Kind, str], str] = {}
_first_process: int | None = None


def add(kind: Kind, site: str, example: str = "") -> None:
    """Report a site, once. `example` ends the sentence with what may differ at its next call."""
    if (kind, site) in _found or len(_found) >= MAX_FINDINGS:
        return
    _found[kind, site] = example
    log.logger.warning("%s. %s", printable(site + example, MAX_LENGTH), kind.value)
    if os.getpid() != _first_process and (folder := os.environ.get(FOLDER_VARIABLE)):
        with suppress(OSError):  # The log has it.
            Path(folder).mkdir(mode=0o700, exist_ok=True)
            Path(folder, digest(kind.name, site)).write_text(json.dumps([kind.name, site, example]))


@contextmanager
def guarded() -> Iterator[None]:
    """Around code that looks into the user's objects. Its errors must not stop their work."""
    try:
        yield
    except Exception as error:
        raise_if_interrupt(error)
        log.unexpected("the report of a call site", error)


def summarize_at_exit() -> None:
    global _first_process
    if FOLDER_VARIABLE not in os.environ:
        _first_process = os.getpid()
        with suppress(OSError):  # A read-only container has no temporary folder.
            os.environ[FOLDER_VARIABLE] = f"{gettempdir()}/celery-safeguards-{uuid4().hex}"
        atexit.register(_print_summary)


def _print_summary() -> None:
    if os.getpid() != _first_process:  # A fork inherits exit handlers.
        return
    if folder := os.environ.get(FOLDER_VARIABLE):
        for path in Path(folder).glob("*"):
            with suppress(OSError, ValueError):  # Its process was killed as it wrote.
                kind, site, example = json.loads(path.read_text())
                _found.setdefault((Kind[kind], site), example)
        rmtree(folder, ignore_errors=True)
    if _found:
        print(summary(), file=sys.stderr)  # Test settings often turn logging off.


def summary() -> str:
    urgent = {site for kind, site in _found if kind in (Kind.WAITED_FOR, Kind.ROLLED_BACK)}
    count = len({site for _, site in _found})
    lines = ["", f'celery_safeguards: ALL_TASKS="warn" found {count} call site(s).']
    for kind in Kind:
        sites = [
            f"  {printable(site + example, MAX_LENGTH)}"
            for (its_kind, site), example in _found.items()
            if its_kind is kind and not (kind is Kind.IN_TRANSACTION and site in urgent)
        ]
        if sites:
            lines += ["", kind.value, *sorted(sites)]
    return "\n".join(lines)
