"""Finding the module that enables the bootstep, in a project that leaves it to `celery --app`."""

import ast
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from django.conf import settings
from django.urls import get_resolver

from celery_safeguards import conf
from celery_safeguards.compat.celery import current_app

_STEP = "SafeguardsStep"


def has_app() -> bool:
    """Whether a web process has the project's Celery app, and not the one that Celery makes up."""
    if getattr(settings, "ROOT_URLCONF", None):
        get_resolver().url_patterns  # noqa: B018 - A view may be what imports the app.
    app = current_app()
    return app.main != "default" or bool(app.fixups) or conf.has_step(app)


def modules_with_step() -> list[str]:
    """The project's modules that would enable the bootstep in a worker, but have not done so here.

    They are only read. Importing one could make another Celery app the current one.
    """
    return sorted(
        name for name, path in _project_modules() if _uses_step(path, name in sys.modules)
    )


def _project_modules() -> Iterator[tuple[str, Path]]:
    """The package of the settings, and the packages and modules beside it, without tests."""
    top = os.environ.get("DJANGO_SETTINGS_MODULE", "").partition(".")[0]
    if (module := sys.modules.get(top)) is None:
        return
    root = Path(next(iter(getattr(module, "__path__", ())), module.__file__ or "")).parent
    is_installed = root.name in ("site-packages", "dist-packages")
    for directory, folders, files in os.walk(root):
        package = Path(directory).relative_to(root).parts
        folders[:] = [
            name
            for name in folders
            if name.isidentifier() and name not in ("tests", "celery_safeguards")
            if (*package, name) == (top,) or os.path.exists(f"{directory}/{name}/__init__.py")
            if package or name == top or not is_installed
        ]
        for file in files:
            stem, suffix = os.path.splitext(file)
            if suffix == ".py" and not stem.startswith(("test_", "tests", "conftest")):
                yield ".".join([*package, stem]).removesuffix(".__init__"), Path(directory, file)


def _uses_step(path: Path, is_imported: bool) -> bool:
    """Whether its code does more than import the bootstep. Comments and docstrings do not count."""
    with suppress(OSError, SyntaxError, ValueError):
        if _STEP.encode() in (source := path.read_bytes()):
            nodes = list(ast.walk(ast.parse(source)))
            names = {_STEP} | {
                node.asname or _STEP
                for node in nodes
                if isinstance(node, ast.alias) and node.name == _STEP
            }
            if is_imported:  # All of it has run, but for the receivers of a worker's signals.
                decorated = [node for node in nodes if getattr(node, "decorator_list", None)]
                nodes = [node for receiver in decorated for node in ast.walk(receiver)]
            return any(_last_name(node) in names for node in nodes)
    return False


def _last_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Constant(value=str(text)) if text.startswith("celery_safeguards"):
            return text.replace(":", ".").rpartition(".")[2]
    return None
