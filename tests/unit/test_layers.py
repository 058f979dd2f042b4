"""The boundaries between folders. `deploy/test_imports.py` has what a web process loads."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import celery_safeguards

PACKAGE = Path(celery_safeguards.__file__).parent
SAFEGUARDS = {"producer", "worker", "revocation"}
TOOLS = {"operations", "admin", "management", "testing"}


def imports_by_module():
    """Each module with those of the package that it imports, inside its functions too."""
    files = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    if name.startswith(f"{PACKAGE.name}."):
                        name = name.partition(".")[2]
                        graph[module] |= {name, name.rpartition(".")[0]} & files.keys()
    return graph


def test_no_modules_import_each_other():
    graph = imports_by_module()
    assert {"conf", "db.pool"} <= graph["worker.bootstep"]
    assert set(TopologicalSorter(graph).static_order()) == graph.keys()


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("producer", {"worker", "revocation", *TOOLS}),
        ("worker", {"producer", "revocation", *TOOLS}),
        ("revocation", {"producer", "worker", *TOOLS}),
        ("relay", {*SAFEGUARDS, *TOOLS}),
        ("db", {"lifecycle", "relay", *SAFEGUARDS, *TOOLS}),
        ("compat", {"db", "lifecycle", "relay", *SAFEGUARDS, *TOOLS}),
    ],
)
def test_boundaries(folder, forbidden):
    inside = {name: used for name, used in imports_by_module().items() if name.startswith(folder)}
    assert inside
    for module, imported in inside.items():
        assert not {name.partition(".")[0] for name in imported} & forbidden, module


def borrowed_names(path):
    """The names that a module imports, or takes from another object."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]


def test_other_packages_private_names_are_only_in_compat():
    pythons_own = {"_make", "_replace", "_getframe"}
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "compat":
            defined = set(re.findall(r"(?:def |self\.)(_\w+)", path.read_text()))
            used = {name for name in borrowed_names(path) if re.fullmatch(r"_[^_]\w*", name)}
            assert used <= defined | pythons_own, path


def test_only_lifecycle_changes_a_messages_row():
    names_the_table = r"\bMESSAGES\b|\b(rows|table)\.table\(|(?<![\w.])table\("
    writers = set()
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text()
        has_statement = re.search(r"UPDATE \{|DELETE FROM ", source)
        if "rows.write(" in source or (has_statement and re.search(names_the_table, source)):
            writers.add(path.name)
    assert writers == {"lifecycle.py"}
