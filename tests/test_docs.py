"""The docs' examples run, and their links lead somewhere."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# The first changes what `import` finds. The second needs a model, so tests/cli runs it.
ELSEWHERE = ("minkowski.md", "segmentation.md")
EXTRAS = ("onnx", "onnxruntime", "open3d")  # an example that needs an absent one is left out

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


def examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p) and p not in ELSEWHERE])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page):
        if all(importlib.util.find_spec(name) for name in EXTRAS if name in example):
            exec(example, names)


def test_the_minkowski_examples_run(tmp_path):
    script = "\n".join([MIGRANT, *examples("minkowski.md"), "assert logits.shape == (100, 20)"])
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = PAGES[page]
    prose = re.sub(r"```.*?```|`[^`]*`", "", path.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
