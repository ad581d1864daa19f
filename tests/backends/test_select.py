import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sparseconv as sc
from sparseconv import backends


def test_options_nest_and_are_undone():
    tensor = torch.empty(0)
    with sc.options(backend="portable"):
        with sc.options(spmm="cusparse"):
            assert backends.select(tensor).name == "portable"
        with pytest.raises(ValueError, match=r"cuda back end.*cpu"), sc.options(backend="cuda"):
            backends.select(tensor)
    assert backends.select(tensor).name == "cpu"
    with pytest.raises(ValueError, match="'fastest'"), sc.options(convolution="fastest"):
        pass


def test_options_belong_to_their_thread():
    def name():
        return backends.select(torch.empty(0)).name

    with ThreadPoolExecutor(1) as other:
        with sc.options(backend="portable"):
            assert (name(), other.submit(name).result()) == ("portable", "cpu")
        inside = sc.options(backend="portable")
        other.submit(inside.__enter__).result()
        assert (name(), other.submit(name).result()) == ("cpu", "portable")
        other.submit(inside.__exit__, None, None, None).result()


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_a_missing_module_warns_once_and_falls_back():
    done = python(
        "import sys, torch, sparseconv as sc\n"
        "sys.modules['sparseconv.backends._cpu'] = None\n"
        "x = sc.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))\n"
        "print(sc.nn.SumPool3d(2)(x).features.item())"
    )
    assert done.stdout == "2.0\n"
    assert done.stderr.count("portable one is used") == 1
