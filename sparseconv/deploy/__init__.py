"""Models as files that need none of their code.

A model is called on stand-ins (`tape`), which refuse whatever depends on one cloud (`refusal`). The
record becomes the plain data of a file (`description`), once several calls agree on it (`tracing`).
That is written (`saving`) or translated (`onnx`). src/saved checks and runs it (`loaded`).
"""

from sparseconv.deploy.loaded import load_program
from sparseconv.deploy.onnx import export_onnx
from sparseconv.deploy.saving import save_program

__all__ = ["export_onnx", "load_program", "save_program"]
