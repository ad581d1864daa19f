"""spconv's module names."""

from __future__ import annotations

import sys
from pathlib import Path

PACKAGE = "sparseconv.spconv"


def public_name(module: str) -> str:
    """What code for spconv calls one of our modules."""
    own = module.removeprefix(f"{PACKAGE}.")
    return own if own.split(".")[0] == "cumm" else module.removeprefix("sparseconv.")


def install() -> None:
    """Make ``import spconv``, its submodules and ``cumm.tensorview`` resolve to us.

    That holds in this process and in those that `multiprocessing` starts from it, such as loader
    workers. Call it before anything imports spconv or cumm.
    """
    ours = {
        public_name(name): module
        for name, module in list(sys.modules.items())
        if f"{name}.".startswith(f"{PACKAGE}.") and "._" not in name
    }
    for name in ("spconv", "cumm"):
        present = sys.modules.get(name)
        if present not in (None, ours[name]) and not getattr(present, "_SPARSECONV_SHIM", False):
            raise RuntimeError(f"install() must come first, but {present!r} is already imported")
    sys.modules.update(ours)
    # A spawned process inherits no modules, but it does inherit the path.
    shims = str(Path(__file__).parent / "_shims")
    if shims not in sys.path:
        sys.path.insert(0, shims)
