"""The manual's examples run, and its reference has every public name.

`make docs` checks its links.
"""

import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sparseconv as sc
from sparseconv.backends import torch_older
from sparseconv.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# The first changes what `import` finds, and the last has a test of its own. The second needs a
# model, so tests/cli runs it.
ELSEWHERE = ("minkowski.md", "segmentation.md", "tutorial.md")
EXTRAS = ("onnx", "onnxruntime", "open3d")

# What a reader of minkowski.md already has.
MIGRANT = f"""
import sys
sys.path[:0] = {[".", *sys.path]!r}
import pathlib, torch, networks, sparseconv, support
model = networks.MinkUNet(3, 20, sparseconv.models.VARIANTS["MinkUNet34C"])
torch.save(model.state_dict(), "weights.pth")
features, coordinates = (x := support.cloud(100, 3)).features, x.coords
pathlib.Path("their_package.py").write_text("import MinkowskiEngine, MinkowskiOps")
"""


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def run(page):
    """An example that needs an absent extra or a newer torch is left out."""
    absent = [name for name in EXTRAS if not importlib.util.find_spec(name)]
    names = {}
    for example in examples(page):
        if not any(name in example for name in (*absent, *torch_older.LACKING)):
            exec(example, names)
    return names


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p) and p not in ELSEWHERE])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page)


def test_the_minkowski_examples_run(tmp_path):
    script = "\n".join([MIGRANT, *examples("minkowski.md"), "assert logits.shape == (100, 20)"])
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300)


def test_the_tutorial_trains_and_deploys_a_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run("tutorial.md")
    assert min(names["iou"].values()) > 0.8
    deployed = names["classes"].indices(sc.io.read("labelled.laz").attributes["classification"])
    assert (deployed == names["found"]).mean() > 0.999
    (line,) = examples("tutorial.md", "sh")
    assert main(line.split()[1:]) == 0


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/reference/*.md")), ids=lambda p: p.stem)
def test_every_public_name_is_in_the_reference(page):
    """It leaves out whatever has no docstring."""
    text = page.read_text("utf-8")
    package = importlib.import_module(re.search(r"^::: (.*)", text, re.MULTILINE)[1])
    public = {name: getattr(package, name) for name in package.__all__}
    public = {name: thing for name, thing in public.items() if callable(thing)}
    sources = {name: inspect.getsource(thing) for name, thing in public.items()}
    assert not [name for name, source in sources.items() if not re.search(':\n    """', source)]
    if listed := re.search(r"members: \[(.*)\]", text, re.DOTALL):  # which sets their order
        assert sorted(re.findall(r"\w+", listed[1])) == sorted(public)
