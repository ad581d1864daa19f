"""The shape of the package: which way imports point, and what is public."""

import ast
import graphlib
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import sparseconv as sc

ROOT = Path(sc.__file__).parent
# A module may import from its own package and from later lines.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["deploy", "segmentation"],
    ["datasets"],
    ["models", "io"],
    ["minkowski", "spconv"],
    ["program"],
    ["nn"],
    ["tensor"],
    ["functional"],
    ["blas"],
    ["geometry"],
    ["backends", "_moved"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
HOMES = {
    name: x.__module__.split(".")[1]
    for name, x in vars(sc).items()
    if name in sc.__all__ and callable(x)
}
PACKAGES = ["", ".blas", ".datasets", ".io", ".minkowski", ".models", ".nn", ".segmentation"]
PACKAGES += [".spconv", ".spconv.pytorch"]


def imported(file):
    """The parts of sparseconv that ``file`` names, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *rest = f"{prefix}{alias.name}".split(".")
                if package == "sparseconv" and rest and rest[0] != "__version__":
                    yield HOMES.get(rest[0], rest[0])


def test_imports_point_one_way():
    parts = [part for part in ROOT.iterdir() if part.is_dir() or part.suffix == ".py"]
    wrong = [
        f"{file.relative_to(ROOT)} imports {name}"
        for part in parts
        if part.stem not in ("__init__", "__pycache__")
        for file in (part.rglob("*.py") if part.is_dir() else [part])
        for name in imported(file)
        if DEPTH.get(name, -1) < DEPTH[part.stem]
    ]
    assert not wrong


def test_no_modules_import_each_other_in_a_circle():
    files = {
        ".".join(file.relative_to(ROOT.parent).with_suffix("").parts): file
        for file in ROOT.rglob("*.py")
    }

    def modules_in(file):
        for node in ast.parse(file.read_text("utf-8")).body:
            if isinstance(node, ast.ImportFrom):
                yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))

    graph = {name: set(modules_in(file)) & files.keys() for name, file in files.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)


def test_importing_loads_nothing_heavier_than_torch():
    script = (
        "import sys, numpy, torch; before = set(sys.modules); import sparseconv; "
        "assert not torch.cuda.is_initialized(); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT.parent)
    others = {name.split(".")[0] for name in loaded.split()} - sys.stdlib_module_names
    assert others <= {"sparseconv", "torch"}
    assert not {"torch._dynamo", "sparseconv.backends._cuda"} & set(loaded.split())


@pytest.mark.parametrize("name", PACKAGES)
def test_each_public_name_exists(name):
    package = importlib.import_module(f"sparseconv{name}")
    assert package.__all__
    assert all(hasattr(package, public) for public in package.__all__)


def declared(module):
    """Each name in a stub, with its number of arguments if it is a function."""
    names = {}
    for node in ast.parse((ROOT / "backends" / f"{module}.pyi").read_text("utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            names |= declared(node.module.rpartition(".")[2])
        elif isinstance(node, ast.FunctionDef):
            names[node.name] = len(node.args.posonlyargs)
        elif isinstance(node, ast.ClassDef | ast.AnnAssign):
            names[node.name if isinstance(node, ast.ClassDef) else node.target.id] = None
    return {name: count for name, count in names.items() if not name.startswith("_")}


@pytest.mark.parametrize("module", ["_cpu", "_cuda", "_rocm"])
def test_the_stubs_match_the_native_modules(module):
    native = pytest.importorskip(f"sparseconv.backends.{module}")
    assert declared(module) == {
        name: value.__doc__.count(": ") if type(value) is type(len) else None
        for name, value in vars(native).items()
        if not name.startswith("_")
    }
