"""What a model returns: the outputs of a program, and how Python arranges them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sparseconv.backends.contract import flattened
from sparseconv.deploy import clouds
from sparseconv.deploy.tape import UnknownDense
from sparseconv.geometry.grid import Grid
from sparseconv.geometry.unknown import UnknownCoords
from sparseconv.program.pending import Pending, Proxy

Arrangement = dict[str, Any]  # its one key says what it is
_CONSTANTS = type(None), bool, int, float, str


class Result(NamedTuple):
    name: str
    pending: Pending
    shape: tuple[int, ...]  # of a row
    grid: Grid | None  # of a sparse tensor

    def fields(self, input_shape: tuple[int, ...]) -> dict[str, Any]:
        """Those of its output in a file, except the value."""
        stride = (self.pending.grid if self.grid is None else self.grid).stride
        bounds = None if self.grid is None else self.grid._shape
        root, resizes = ((), ()) if bounds is None else (bounds.root, bounds.resizes)
        return {
            "name": self.name,
            "shape": [*self.shape],
            "stride": [*stride],
            # Only MinkowskiEngine's global pooling has this stride.
            "omits_empty_samples": not any(stride),
            "is_sparse": self.grid is not None,
            "is_bounded": bounds is not None,
            "root": [] if root == input_shape else [*root],
            "resizes": [number for resize in resizes for number in flattened(resize)],
        }


class Results:
    """``given`` has copies of the dicts that the model was called with, which it may return."""

    def __init__(self, op: str, returned: Any, given: Sequence[Mapping[Any, Any]]) -> None:
        self._op, self._given = op, given
        self.all: list[Result] = []
        self._coords: list[tuple[Arrangement, UnknownCoords]] = []
        self.arrangement = self._arranged(returned, ())
        if not self.all:
            raise ValueError(f"{op}: the model returns no features")
        stores = [each.pending.grid._store for each in self.all]
        for arrangement, coords in self._coords:
            if coords.grid._store not in stores:
                raise ValueError(f"{op}: the model returns coordinates, but no features on them")
            arrangement["coords"] = stores.index(coords.grid._store)

    def _arranged(self, value: Any, path: tuple[str, ...]) -> Arrangement:
        name = ".".join(path)
        if (result := self._result(name, value)) is not None:
            self.all.append(result)
            return {"output": len(self.all) - 1}
        if isinstance(value, UnknownCoords):
            self._coords.append(({}, value))
            return self._coords[-1][0]
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            own = (item for item in value.items() if not self._was_given(*item))
            return {"dict": [[key, self._arranged(each, (*path, key))] for key, each in own]}
        if isinstance(value, list | tuple):
            items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [self._arranged(each, (*path, str(key))) for key, each in items]}
        if isinstance(value, _CONSTANTS):
            return {"constant": value}
        raise TypeError(
            f"{self._op}: the model returns a {type(value).__name__}{f' as {name}' * bool(name)}. "
            "A program gives what its layers make of the cloud, in tuples, lists and dicts"
        )

    def _was_given(self, key: str, value: Any) -> bool:
        return any(key in entries and entries[key] is value for entries in self._given)

    def _result(self, name: str, value: Any) -> Result | None:
        if isinstance(value, UnknownDense):
            return Result(name, value.pending, value.shape[1:], None)
        sparse = clouds.as_native(self._op, value)
        features = value if sparse is None else sparse.features
        if not isinstance(features, Proxy):
            return None
        pending, grid = features._pending, None if sparse is None else sparse.grid
        return Result(name, pending, pending.shape[1:], grid)


def arranged(
    arrangement: Arrangement, output: Callable[[int], Any], coords: Callable[[int], Any]
) -> Any:
    """What the model returned, from each ``output`` and its ``coords`` by their number."""
    ((kind, content),) = arrangement.items()
    if kind == "constant":
        return content
    if kind in ("output", "coords"):
        return (output if kind == "output" else coords)(operator.index(content))
    if kind == "dict":
        return {key: arranged(each, output, coords) for key, each in content}
    items = (arranged(each, output, coords) for each in content)
    return {"list": list, "tuple": tuple}[kind](items)
