"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import celery_safeguards

PACKAGE = Path(celery_safeguards.__file__).parent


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
