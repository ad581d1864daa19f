"""Within the package, imports point one way."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

from sparseconv import segmentation

ROOT = Path(segmentation.__file__).parent
# A folder may import from those before it, and from the modules beside the folders.
FOLDERS = ["model", "labelling", "report", "training"]


def test_imports_point_down_the_folders_and_make_no_circle():
    prefix, graph = f"{segmentation.__name__}.", {}
    for file in ROOT.rglob("[!_]*.py"):
        *folders, name = file.relative_to(ROOT).with_suffix("").parts
        package = ".".join([segmentation.__name__, *folders])
        imported = [
            resolve_name("." * node.level + (node.module or ""), package)
            for node in ast.walk(ast.parse(file.read_text("utf-8")))
            if isinstance(node, ast.ImportFrom)
        ]
        own = {module.removeprefix(prefix) for module in imported if module.startswith(prefix)}
        graph[".".join([*folders, name])] = own

    def level(module):
        return FOLDERS.index(module.partition(".")[0]) if "." in module else -1

    assert {level(module) for module in graph} == {-1, 0, 1, 2, 3}
    assert not [(a, b) for a in graph for b in graph[a] if level(b) > level(a)]
    graphlib.TopologicalSorter(graph).prepare()
