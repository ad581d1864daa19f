import sys

import pytest

import sparseconv.spconv


@pytest.fixture
def installed(monkeypatch):
    """`import spconv` gives ours, for the length of a test."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    sparseconv.spconv.install()
    yield
    for name in [name for name in sys.modules if name.split(".")[0] in ("spconv", "cumm")]:
        del sys.modules[name]
