"""The modules of io/ and of blas/ import one another in no circle, inside functions neither."""

import ast
import graphlib
import importlib
from importlib.util import resolve_name
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["sparseconv.io", "sparseconv.blas"])
def test_imports_make_no_circle(name):
    root, graph = Path(importlib.import_module(name).__file__).parent, {}
    for file in (file for file in root.rglob("*.py") if file.stem != "__init__"):
        *folders, stem = file.relative_to(root).with_suffix("").parts
        package = ".".join([name, *folders])
        imported = graph[f"{package}.{stem}"] = set()
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                imported |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
    assert any(imported & graph.keys() for imported in graph.values())
    graphlib.TopologicalSorter(graph).prepare()
