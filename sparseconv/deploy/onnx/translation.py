"""A method for each operation of a saved program. Half types sum in fp32, and round once."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import TensorProto, helper

import sparseconv
from sparseconv.deploy.onnx.graph import INT32, INT64, Graph
from sparseconv.deploy.onnx.sites import Geometry
from sparseconv.deploy.tracing import Trace

OPSET, IR_VERSION = 18, 8
_FLOAT, _DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
_DTYPES = {"F16": TensorProto.FLOAT16, "BF16": TensorProto.BFLOAT16, "F32": _FLOAT, "F64": _DOUBLE}
_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes
Fields = dict[str, Any]


class Features(NamedTuple):
    """``name`` has the type of the sums, and values that ``dtype`` can hold."""

    name: str
    dtype: int
    channels: int
    sites: str

    @property
    def number(self) -> Any:
        return np.float64 if self.dtype == _DOUBLE else np.float32

    @property
    def wide(self) -> int:
        return _DOUBLE if self.dtype == _DOUBLE else _FLOAT


class Map(NamedTuple):
    table: str | None  # None where each row reads itself
    offsets: int
    inputs: str
    outputs: str


def translated(trace: Trace) -> Any:
    """The ONNX model."""
    if (
        size := sum(max(4, w.itemsize) * w.numel() for w in trace.weights.values())
    ) > _LARGEST_FILE:
        raise ValueError(
            f"export_onnx: a file can hold {_LARGEST_FILE} bytes of weights, got {size}"
        )
    translation = _Translation(trace)
    values = translation.values
    for fields in trace.document["values"]:
        inputs = [None if value < 0 else values[value] for value in fields.get("inputs", ())]
        values.append(getattr(translation, fields["operation"])(fields, *inputs))
    outputs = [
        described
        for place, fields in enumerate(trace.document["outputs"])
        for described in translation.output(fields, f".{fields['name']}" if place else "")
    ]
    g = translation.graph
    return helper.make_model(
        helper.make_graph(g.nodes, "sparseconv", translation.inputs, outputs, g.constants),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="sparseconv",
        producer_version=sparseconv.__version__,
    )


class _Translation:
    def __init__(self, trace: Trace) -> None:
        self._weights, self._input = trace.weights, trace.document["input"]
        self._axes, channels = len(self._input["stride"]), self._input["channels"]
        self.graph = g = Graph()
        self._geometry, dtype = Geometry(g, self._axes), _DTYPES[self._input["dtype"]]
        self.inputs = [
            helper.make_tensor_value_info("coords", INT32, ["rows", 1 + self._axes]),
            helper.make_tensor_value_info("features", dtype, ["rows", channels]),
        ]
        features = Features("features", dtype, channels, g("Cast", "coords", to=INT64))
        features = features._replace(name=g("Cast", "features", to=features.wide))
        self.values: list[Any] = [features.sites, features]

    def output(self, fields: Fields, suffix: str) -> list[Any]:
        g, x = self.graph, self.values[fields["value"]]
        sites, feats = x.sites, x.name
        if fields["omits_empty_samples"]:
            filled = g("Unique", self._batch(self.values[0]), sorted=1)
            sites, feats = g("Gather", sites, filled), g("Gather", feats, filled)
        rows = "rows" if sites == self.values[0] else f"rows_{sites}"
        feats = g("Cast", g.reshaped(feats, g.length(sites), fields["shape"]), to=x.dtype)
        coords = g("Cast", sites, to=INT32)
        return [
            g.output(f"out_coords{suffix}", coords, INT32, [rows, 1 + self._axes]),
            g.output(f"out_features{suffix}", feats, x.dtype, [rows, *fields["shape"]]),
        ]

    def _batch(self, sites: str) -> str:
        return self.graph("Gather", sites, 0, axis=1)

    def _rounded(self, like: Features, name: str) -> Features:
        if like.dtype != like.wide:
            name = self.graph("Cast", self.graph("Cast", name, to=like.dtype), to=like.wide)
        return like._replace(name=name)

    # Weights and sites

    def weight(self, fields: Fields) -> np.ndarray:
        weight = self._weights[fields["tensor"]].detach().cpu()
        return weight.to(torch.promote_types(weight.dtype, torch.float32)).numpy().reshape(-1)

    def shape(self, fields: Fields) -> list[int]:
        return fields["sizes"] or self._input["shape"]

    def cells(self, fields: Fields, sites: str) -> str:
        return self._geometry.cells(sites, fields["stride"])

    def reach(self, fields: Fields, sites: str, root: list[int] | None) -> str:
        return self._geometry.reach(sites, root, fields)

    def origins(self, _: Fields) -> str:
        g = self.graph
        if fixed := self._input["fixed_samples"]:
            return self._geometry.origins(g.name_of([fixed]))
        largest = g("ReduceMax", g("Concat", [-1], self._batch(self.values[0]), axis=0))
        return self._geometry.origins(g("Add", largest, 1))

    def map(self, fields: Fields, inputs: str, outputs: str) -> Map:
        is_identity = inputs == outputs and fields["offsets"] == [0] * self._axes
        is_identity &= not fields["scale"]
        table = None if is_identity else self._geometry.table(inputs, outputs, fields)
        return Map(table, len(fields["offsets"]) // self._axes, inputs, outputs)

    def transpose(self, _: Fields, kmap: Map) -> Map:
        table = kmap.table and self._geometry.transposed(kmap.table, kmap.inputs)
        return Map(table, kmap.offsets, kmap.outputs, kmap.inputs)

    # Features

    def _over_offsets(
        self, kmap: Map, x: Features, term: Any, channels: int, join: str = "Add", absent: float = 0
    ) -> str:
        """Joins ``term(offset, the rows read there)``. A row that is absent has the value given."""
        g = self.graph
        if kmap.table is None:
            return term(0, x.name)
        padded = g("Pad", x.name, [1, 0, 0, 0], x.number(absent))

        def add(offset: str, total: str) -> tuple[None, list[str]]:
            rows = g("Gather", padded, g("Gather", kmap.table, offset))
            return None, [g(join, total, term(offset, rows))]

        start = g.filled(x.number(absent), g.length(kmap.outputs), [channels])
        return g.loop(kmap.offsets, [(start, x.wide)], add)[0]

    def convolve(
        self,
        fields: Fields,
        kmap: Map,
        x: Features,
        residual: Any,
        weight: Any,
        bias: Any,
        *norm: Any,
    ) -> Features:
        g, groups, channels = self.graph, fields["groups"], fields["channels"]
        inputs, outputs = x.channels // groups, channels // groups
        if fields["out_first"]:
            weight = weight.reshape(channels, -1).T
        weight = weight.reshape(kmap.offsets, inputs, groups, outputs).transpose(0, 2, 1, 3)
        is_depthwise = groups > 1 and inputs == outputs == 1
        shape = (
            (inputs, outputs) if groups == 1 else (groups,) if is_depthwise else weight.shape[1:]
        )
        matrices = g.name_of(weight.reshape(-1, *shape).astype(x.number))

        def product(offset: Any, rows: str) -> str:
            matrix = g("Gather", matrices, offset)
            if groups == 1 or is_depthwise:
                return g("Mul" if is_depthwise else "MatMul", rows, matrix)
            count = g.length(rows)
            parts = g("Transpose", g.reshaped(rows, count, [groups, inputs]), perm=[1, 0, 2])
            sums = g("Transpose", g("MatMul", parts, matrix), perm=[1, 0, 2])
            return g.reshaped(sums, count, [channels])

        sums = self._over_offsets(kmap, x, product, channels)
        if bias is not None:
            sums = g("Add", sums, bias.astype(x.number))
        y = Features(sums, x.dtype, channels, kmap.outputs)
        return self._finished(
            fields, y if norm[0] is None else self._normed(fields, y, *norm), residual
        )

    def _normed(self, fields: Fields, x: Features, *vectors: Any) -> Features:
        g = self.graph
        mean, var, weight, bias = (None if v is None else v.astype(x.number) for v in vectors)
        if mean is None:
            centred = g("Sub", x.name, self._mean_row(x, x.name))
            var = self._mean_row(x, g("Mul", centred, centred))
        else:
            centred = g("Sub", x.name, mean)
        deviation = g("Sqrt", g("Add", var, x.number(fields["eps"])))
        y = g("Mul", centred, g("Div", x.number(1) if weight is None else weight, deviation))
        return x._replace(name=y if bias is None else g("Add", y, bias))

    def _mean_row(self, like: Features, rows: str) -> str:
        g = self.graph
        count = g("Cast", g("Max", g.length(rows), 1), to=_DOUBLE)
        total = g("ReduceSum", g("Cast", g("Pad", rows, [1, 0, 0, 0]), to=_DOUBLE), [0])
        return g("Cast", g("Div", total, count), to=like.wide)

    def _finished(self, fields: Fields, x: Features, residual: Features | None) -> Features:
        y = x.name if residual is None else self.graph("Add", x.name, residual.name)
        return self._rounded(x, self.graph("Relu", y) if fields["relu"] else y)

    def norm(self, fields: Fields, x: Features, residual: Any, *vectors: Any) -> Features:
        return self._finished(fields, self._normed(fields, x, *vectors), residual)

    def activate(self, fields: Fields, x: Features, other: Features | None) -> Features:
        g, function, number = self.graph, fields["function"], x.number
        y = x.name if other is None else g("Add", x.name, other.name)
        if function in ("relu", "sigmoid", "tanh"):
            y = g(function.capitalize(), y)
        elif function in ("leaky_relu", "elu"):
            below = y if function == "leaky_relu" else g("Sub", g("Exp", y), number(1))
            y = g("Where", g("Greater", y, number(0)), y, g("Mul", below, number(fields["slope"])))
        elif function == "silu":
            y = g("Mul", y, g("Sigmoid", y))
        elif function == "gelu":
            share = g("Add", g("Erf", g("Mul", y, number(math.sqrt(0.5)))), number(1))
            y = g("Mul", y, g("Mul", share, number(0.5)))
        return self._rounded(x, y)

    def cat(self, _: Fields, *parts: Features) -> Features:
        joined = self.graph("Concat", *(part.name for part in parts), axis=1)
        return parts[0]._replace(name=joined, channels=sum(part.channels for part in parts))

    def convert(self, fields: Fields, x: Features) -> Features:
        y = x._replace(dtype=_DTYPES[fields["dtype"]])
        return self._rounded(y, self.graph("Cast", x.name, to=y.wide))

    def _pooled(self, like: Features, reduction: str, joined: str, counts: str) -> Features:
        """``counts`` is int64 [M, 1]. Where there are no rows the result is zero."""
        g = self.graph
        if reduction == "mean":
            joined = g("Div", joined, g("Cast", g("Max", counts, 1), to=like.wide))
        elif reduction == "rectified_max":
            joined = g("Relu", joined)
        elif reduction != "sum":
            joined = g("Where", g("Greater", counts, 0), joined, like.number(0))
        return self._rounded(like, joined)

    def pool(self, fields: Fields, kmap: Map, x: Features) -> Features:
        g, reduction = self.graph, fields["reduction"]
        join, absent = ("Max", -math.inf) if "max" in reduction else ("Add", 0)
        joined = self._over_offsets(kmap, x, lambda _, rows: rows, x.channels, join, absent)
        counts = g.name_of([[1]])
        if kmap.table is not None:
            present = g("Transpose", g("Min", kmap.table, 1))
            counts = g("MatMul", present, np.ones((kmap.offsets, 1), np.int64))
        return self._pooled(x._replace(sites=kmap.outputs), reduction, joined, counts)

    def pool_samples(self, fields: Fields, origins: str, x: Features) -> Features:
        """Sums are in fp64, since a sample may have millions of rows."""
        g, reduction, samples = self.graph, fields["reduction"], self.graph.length(origins)
        batch = g("Unsqueeze", self._batch(x.sites), [1])

        def scattered(start: np.generic, rows: str, width: int, join: str) -> str:
            places = g("Expand", batch, g("Shape", rows))
            empty = g.filled(start, samples, [width])
            return g("ScatterElements", empty, places, rows, axis=0, reduction=join)

        if reduction == "max":
            joined = scattered(x.number(-math.inf), x.name, x.channels, "max")
        else:
            sums = scattered(np.float64(0), g("Cast", x.name, to=_DOUBLE), x.channels, "add")
            joined = g("Cast", sums, to=x.wide)
        counts = scattered(np.int64(0), g.filled(np.int64(1), g("Shape", batch)), 1, "add")
        return self._pooled(x._replace(sites=origins), reduction, joined, counts)

    def dense(self, fields: Fields, origins: str, x: Features) -> Features:
        """A site that has no place gets an index that is out of range, which is an error."""
        g, shape, samples = self.graph, fields["shape"], self.graph.length(origins)
        distance = g("Sub", x.sites, [0, *fields["origin"]])
        cells = g("Div", distance, [1, *fields["stride"]])
        cells = g("Where", g("Less", distance, 0), 2**40, cells)
        empty = g.filled(x.number(0), samples, [*shape, x.channels])
        dense = g("ScatterND", empty, cells, x.name)
        if not fields["channels_last"]:
            dense = g("Transpose", dense, perm=[0, self._axes + 1, *range(1, self._axes + 1)])
        channels = math.prod(shape) * x.channels
        return Features(g.reshaped(dense, samples, [channels]), x.dtype, channels, origins)
