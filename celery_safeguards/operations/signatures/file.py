"""The file: JSON with one line for each task, so that two branches rarely conflict."""

import json
import re
from pathlib import Path
from typing import Any

from celery_safeguards.operations.signatures import parameters
from celery_safeguards.operations.signatures.release import Contract, Release
from celery_safeguards.operations.storage import OperationError

DEFAULT_PATH = "task-signatures.json"
FORMAT_KEY, FORMAT = "celery_safeguards_signatures", 1

_CONFLICT = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)


class Replaceable(OperationError):
    """The file is missing, empty or a damaged one of ours, so `--write` loses nothing."""


def write(path: Path, release: Release) -> None:
    lines = [
        f"    {json.dumps(name)}: {json.dumps(_dump(contract))}"
        for name, contract in sorted(release.tasks.items())
    ]
    head = f'  "{FORMAT_KEY}": {FORMAT},\n  "namespace": {json.dumps(release.namespace)},\n'
    text = "{\n" + head + '  "tasks": {\n' + ",\n".join(lines) + "\n  }\n}\n"
    try:
        path.write_bytes(text.encode("ascii"))
    except OSError as error:
        raise OperationError(f"Cannot write {path}: {error.strerror}.") from None


def read(path: Path) -> Release:
    text = _read_text(path)
    if not text.strip():
        raise Replaceable(f"{path} is empty. Restore it, or make it again with --write.")
    if f'"{FORMAT_KEY}"' not in text:
        raise OperationError(f"{path} is not a file of task signatures. Name another with --file.")
    if marker := _CONFLICT.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise Replaceable(
            f"{path} has a merge conflict at line {line}. Take the version of the branch that is "
            "deployed, run --check, and then --write."
        )
    try:
        fields = json.loads(text, object_pairs_hook=_without_rivals)
        if (version := fields[FORMAT_KEY]) > FORMAT:
            raise OperationError(f"{path} has format {version}: upgrade celery_safeguards.")
        tasks = {name: _load(name, task) for name, task in fields["tasks"].items()}
        return Release(fields["namespace"], tasks)
    except KeyError as error:
        why = f"it has no {error}"
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        why = str(error)
    raise Replaceable(f"{path} is damaged ({why}). Restore it, or make it again with --write.")


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise Replaceable(
            f"There is no {path.absolute()}. Make it with --write, from the code that is "
            "deployed, and commit it. If it is elsewhere, name it with --file."
        ) from None
    except OSError as error:
        raise OperationError(f"Cannot read {path}: {error.strerror}.") from None
    # Notepad may add a byte order mark, and PowerShell's `>` writes UTF-16.
    return data.decode(json.detect_encoding(data), "replace")


def _without_rivals(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A merge that kept both sides would otherwise leave the last one, without a word."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"it has {key} twice")
    return fields


def _dump(contract: Contract) -> dict[str, object]:
    fields = {"parameters": parameters.dump(contract.parameters), "queue": contract.queue}
    return {**fields, "scopes": contract.scopes} if contract.scopes else {**fields}


def _load(name: str, fields: Any) -> Contract:
    match isinstance(fields, dict) and {"scopes": [], **fields}:
        case {"parameters": str(text), "queue": str() | None as queue, "scopes": list(scopes)} if (
            all(isinstance(scope, str) for scope in scopes)
        ):
            try:
                return Contract(parameters.load(text), queue, tuple(sorted(scopes)))
            except ValueError as error:
                raise ValueError(f"the parameters of {name}: {error}") from None
    raise ValueError(f"{name} needs its parameters and its queue as text, and its scopes as a list")
