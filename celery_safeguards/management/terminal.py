"""Output that reads well in a terminal and in a pipe, questions, and Ctrl-C."""

import json
import shutil
import signal
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from threading import Event, current_thread, main_thread
from time import monotonic

from django.core.management.base import BaseCommand, CommandError, OutputWrapper

from celery_safeguards.utils.text import readable_stored

MAX_LINE_LENGTH = 4000
#: Column widths come from this many rows, so that a long table can stream.
ROWS_MEASURED = 1000
MIN_LAST_COLUMN = 20


class Terminal:
    """Results go to stdout; progress and notes go to stderr. All text is escaped here."""

    def __init__(self, command: BaseCommand, verbosity: int) -> None:
        self._out, self._err, self.style = command.stdout, command.stderr, command.style
        self._is_quiet = verbosity == 0
        self._width = shutil.get_terminal_size().columns if self._out.isatty() else None

    def say(
        self, text: str = "", style: Callable[[str], str] | None = None, indent: str = ""
    ) -> None:
        text = _shown(text)
        if self._width:
            text = textwrap.fill(
                text,
                self._width,
                subsequent_indent=indent,
                break_long_words=False,
                break_on_hyphens=False,
            )
        self._write(text, style)

    def note(self, text: str, ending: str = "\n") -> None:
        self._err.write(_shown(text), style_func=str, ending=ending)
        self._err.flush()

    def json(self, value: object) -> None:
        self._write(json.dumps(value, indent=2))

    def json_list(self, values: Iterable[object]) -> None:
        self._out.write("[", ending="")
        for position, value in enumerate(values):
            self._out.write(f"{',' if position else ''}\n{json.dumps(value)}", ending="")
        self._write("\n]")

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[object]], may_cut: bool = True
    ) -> None:
        """One line a row. Only a terminal's width cuts anything, and only the last column."""
        cells = ([_shown(str(cell)) or "-" for cell in row] for row in rows)
        measured = list(islice(cells, ROWS_MEASURED))
        widths = [max(map(len, column)) for column in zip(header, *measured, strict=True)]
        for row in chain([header], measured, cells):
            start = "".join([f"{cell:<{n}}  " for cell, n in zip(row[:-1], widths, strict=False)])
            last = row[-1]
            if (
                may_cut
                and self._width
                and len(last) > (room := max(self._width - len(start), MIN_LAST_COLUMN))
            ):
                last = f"{last[: room - 3]}..."
            self._write(start + last, self.style.MIGRATE_LABEL if row is header else None)

    def confirm(self, question: str) -> None:
        self.note(f"{question} [y/N] ", ending="")
        answer = sys.stdin.readline() if sys.stdin else ""
        if not answer:
            self.note("")
            raise CommandError("No answer, so nothing was changed. In a script, pass --no-input.")
        if answer.strip().lower() not in ("y", "yes"):
            raise CommandError("Cancelled. Nothing was changed.")

    @contextmanager
    def progress(self, doing: str, total: int | None = None) -> Iterator["Progress"]:
        progress = Progress(None if self._is_quiet else self._err, doing, total)
        try:
            yield progress
        finally:
            progress.close()

    def _write(self, line: str, style: Callable[[str], str] | None = None) -> None:
        encoding = getattr(self._out, "encoding", None) or "utf-8"
        self._out.write(line.encode(encoding, "backslashreplace").decode(encoding), style)


def _shown(text: str) -> str:
    # Most text is plain, and a list may have a million lines.
    is_plain = text.isprintable() and "\\" not in text and len(text) <= MAX_LINE_LENGTH
    return text if is_plain else readable_stored(text, MAX_LINE_LENGTH)


class Progress:
    """One line that is rewritten in a terminal, and a line every few seconds in a log."""

    def __init__(self, stream: OutputWrapper | None, doing: str, total: int | None) -> None:
        self._stream, self._doing, self._total = stream, doing, total
        self._is_live = stream is not None and stream.isatty()
        self._every = 0.2 if self._is_live else 5
        self._next = monotonic() + min(self._every, 1)
        self._has_line = False
        self.done = 0

    def advance(self, count: int) -> None:
        self.done += count
        self.show(f"{self.done:,}" + (f" of {self._total:,}" if self._total else ""))

    def show(self, text: str) -> None:
        if self._stream is None or monotonic() < self._next:
            return
        self._next = monotonic() + self._every
        line = _shown(f"{self._doing}: {text}")
        if self._is_live:
            line, self._has_line = f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", True
        self._stream.write(line, style_func=str, ending="" if self._is_live else "\n")
        self._stream.flush()

    def close(self) -> None:
        if self._stream and self._has_line:
            self._stream.write("\r\x1b[K", style_func=str, ending="")


@contextmanager
def stop_requests() -> Iterator[Event]:
    """The first SIGTERM or Ctrl-C only sets the event. A second one acts as it did before."""
    requested = Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ()
    before = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def on_signal(*_: object) -> None:
        requested.set()
        restore()

    for number in numbers:
        signal.signal(number, on_signal)
    try:
        yield requested
    finally:
        restore()
