"""What convolutions and pooling have in common: their geometry and their keys."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from sparseconv.backends import checks
from sparseconv.backends.torch_internals import before_loading
from sparseconv.geometry.shape import Shape
from sparseconv.spconv.core import ConvAlgo
from sparseconv.spconv.pytorch._keys import Form, IndiceData, Settings
from sparseconv.spconv.pytorch._level import Level
from sparseconv.spconv.pytorch.core import SparseConvTensor, expand_nd
from sparseconv.spconv.pytorch.modules import SparseModule
from sparseconv.tensor.sparse_tensor import SparseTensor

_LEAST = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
_MOST_VOXELS = "max_num_voxels_during_training"


class Windowed(SparseModule):
    """Its geometry is in lists, which can be assigned or edited."""

    ndim: int
    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    output_padding: list[int]
    transposed = inverse = False
    _form: Form | None = None

    def __init__(
        self,
        ndim: int,
        window: tuple[Any, ...],
        subm: bool,
        indice_key: Any,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
        device: Any = None,
    ) -> None:
        """``window`` has the values of the first five `Settings`."""
        super().__init__(name)
        if not 1 <= ndim <= checks.MAX_DIMS:
            raise ValueError(f"ndim must be from 1 to {checks.MAX_DIMS}, got {ndim}")
        self.ndim, self.subm, self.indice_key = ndim, subm, indice_key
        for setting, value in zip(_LEAST, window, strict=True):
            setattr(self, setting, value)
        self.algo = ConvAlgo.Native if algo is None else algo
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not (subm or self.inverse):
            self.register_buffer(_MOST_VOXELS, torch.zeros(1, dtype=torch.int32, device=device))
            # A hook, since mmdetection3d replaces `SparseModule._load_from_state_dict`.
            before_loading(self, _allow_no_voxel_count)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _LEAST:
            value = expand_nd(self.ndim, value, name, _LEAST[name])
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_form"}

    def get_max_num_voxels(self) -> Tensor | None:
        return self._buffers.get(_MOST_VOXELS)

    def _current_form(self, op: str) -> Form:
        form = self._form
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.output_padding
        if form is None or form.settings != (*window, self.indice_key):
            settings = Settings._make((*copy.deepcopy(window), self.indice_key))
            form = vars(self)["_form"] = Form.of(op, settings, self.subm, self.transposed)
        return form

    def _record(self, op: str, x: SparseConvTensor, form: Form) -> IndiceData:
        """The one under this layer's key, or else a new one."""
        key, shape = self.indice_key, x._shape
        if len(shape) != self.ndim:
            raise ValueError(f"{op}: expected {self.ndim} spatial axes, got the shape {shape}")
        if key is not None and (record := x.indice_dict.get(key)) is not None:
            self._check_reuse(op, record, form, shape)
            return record
        if self.inverse:
            raise ValueError(
                f"{op}: the tensor has no record under the key {key!r}, only under "
                f"{list(x.indice_dict)}. An inverse takes the key of the layer that it undoes"
            )
        source = x._located()
        if self.subm:
            return IndiceData(form, source, source, [*shape], [*shape], self.algo)
        inputs = source.first_samples(x.batch_size)
        if inputs.shape != tuple(shape):
            inputs = inputs._bounded(Shape.of(tuple(shape)))
        outputs = form.geometry.output_grid(op, inputs)
        sizes = outputs.shape or ()
        return IndiceData(form, source, Level(outputs, sizes), [*shape], [*sizes], self.algo)

    def _check_reuse(self, op: str, record: IndiceData, form: Form, shape: list[int]) -> None:
        made, key = record._form, self.indice_key
        if not (made.is_subm if self.subm else self.inverse and not made.is_subm):
            kind = "a submanifold layer" if made.is_subm else "a layer that makes new sites"
            raise ValueError(
                f"{op}: the key {key!r} is that of {kind}. Only submanifold layers share a key, "
                "and an inverse takes that of a layer that makes new sites"
            )
        theirs, ours = made.settings, form.settings
        if theirs.kernel_size != ours.kernel_size:
            differs = "size", theirs.kernel_size, ours.kernel_size
        elif self.subm and theirs.dilation != ours.dilation:
            differs = "dilation", theirs.dilation, ours.dilation
        elif record.out_spatial_shape != shape:
            differs = "spatial shape", record.out_spatial_shape, shape
        else:
            return
        raise ValueError(
            f"{op}: the key {key!r} is for the {differs[0]} {differs[1]}, got {differs[2]}"
        )

    def _output(
        self, x: SparseConvTensor, values: SparseTensor, record: IndiceData
    ) -> SparseConvTensor:
        out = x._with(values)
        out._indices, out.indice_dict = None, x.indice_dict.copy()
        if self.inverse:
            out._level, out._shape = record._source, [*record.spatial_shape]
            return out
        out._level = record._target
        if self.indice_key is not None:
            out.indice_dict[self.indice_key] = record
        if not self.subm:
            out._shape = [*record.out_spatial_shape]
            if (most := self._buffers.get(_MOST_VOXELS)) is not None:
                most.clamp_(min=len(record._target.grid))
        return out

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation"
        key = "" if self.indice_key is None else f", indice_key={self.indice_key!r}"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names) + key


def _allow_no_voxel_count(layer: Windowed, state_dict: Any, prefix: str, *_: Any) -> None:
    state_dict.setdefault(prefix + _MOST_VOXELS, torch.zeros(1, dtype=torch.int32))
