"""Imports in deploy/ run down its floors, and never in a circle."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

from skdeploy import deploy

ROOT = Path(deploy.__file__).parent
FLOORS = ["cli", "checks", "release", "language speech", "device", "bundles", "text transport"]


def module_name(path):
    return ".".join(["skdeploy.deploy", *path.relative_to(ROOT).with_suffix("").parts])


def imports_of(path):
    package = module_name(path).rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (source, *(f"{source}.{alias.name}" for alias in node.names))


def floor_of(module):
    return next(at for at, rooms in enumerate(FLOORS) if module.split(".")[2] in rooms.split())


def test_imports_run_one_way():
    paths = {module_name(path): path for path in ROOT.glob("*/*.py")}
    graph = {name: set(imports_of(path)) & paths.keys() for name, path in paths.items()}
    assert sum(map(len, graph.values())) > 100
    for name, imported in graph.items():
        outside = [other for other in imported if other.split(".")[2] != name.split(".")[2]]
        assert all(floor_of(other) > floor_of(name) for other in outside), (name, outside)
    TopologicalSorter(graph).prepare()
