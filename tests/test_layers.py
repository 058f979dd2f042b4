"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import celery_safeguards

PACKAGE = Path(celery_safeguards.__file__).parent

#: A part may import those that come after it.
LAYERS = """
    __init__ apps admin management metrics testing migrations models operations tasks
    checks inspection bootstep decorator hooks services presence sweep
    requeue revocation commit
    relay delivery background endings broker store
    locks running policy scopes workflows message declarations marks
    conf log signals instants text
""".split()  # noqa: SIM905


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


def rank(module):
    return LAYERS.index(module.partition(".")[0])


def test_no_part_imports_one_above_it():
    graph = imports_by_module()
    assert {"conf", "store.connections"} <= graph["bootstep"]
    assert [(by, of) for by in graph for of in graph[by] if rank(of) < rank(by)] == []


def test_no_modules_import_each_other():
    graph = imports_by_module()
    assert set(TopologicalSorter(graph).static_order()) == graph.keys()
