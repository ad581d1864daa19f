"""The model file: safetensors weights, with metadata that say how to build and feed the network."""

from __future__ import annotations

import errno
import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sparseconv.datasets import Classes
from sparseconv.io.errors import InputError, naming
from sparseconv.io.files import PathLike, atomic_write
from sparseconv.models import Variant

from .features import Feature
from .network import Network, PointNetwork, VoxelNetwork
from .orientation import require_axis
from .profile import TrainingProfile

MODEL_NAME = "model.safetensors"
FORMAT_VERSION = 3
_MOST_VIEWS = 64


class View(NamedTuple):
    """A way to lay the voxels over a scan: turned about z by ``angle`` radians, then shifted."""

    angle: float = 0.0
    shift: tuple[float, ...] = (0.0, 0.0, 0.0)
    """In voxels."""


@dataclass(frozen=True)
class ModelSpec:
    """Everything about a model but its weights."""

    variant: Variant
    voxel_size: float
    features: tuple[Feature, ...]
    classes: Classes
    label_field: str
    density: float
    """Points to a square metre in the training data."""
    point_width: int = 0
    """Of the layers that work on single points, if there are any."""
    views: tuple[View, ...] = (View(),)
    """Prediction averages over these."""
    up: str = "z"
    """The axis that was up in the training scans."""
    profile: TrainingProfile | None = None
    shape_scales: int = 0
    """At how many scales the U-Net is told the shape around each voxel."""

    def __post_init__(self) -> None:
        require_axis(self.up)
        if not 0 < self.density < math.inf:
            raise InputError(f"the density must be positive, got {self.density}")
        if not 0 < self.voxel_size < math.inf:
            raise InputError(f"the voxel size must be positive, got {self.voxel_size}")
        valid = (len(v.shift) == 3 and math.isfinite(v.angle + sum(v.shift)) for v in self.views)
        if not (0 < len(self.views) <= _MOST_VIEWS and all(valid)):
            raise InputError(f"expected 1 to {_MOST_VIEWS} views, each of four finite numbers")

    @property
    def channels(self) -> int:
        return 1 + sum(feature.kind.channels for feature in self.features)

    @property
    def raster_reach(self) -> float:
        """In metres; 0 if no feature depends on the points around."""
        return max((feature.kind.reach for feature in self.features), default=0.0)

    @property
    def raster_cell(self) -> float:
        """The finest that a feature uses, in metres."""
        return min([1.0, *(feature.cell for feature in self.features if feature.cell)])

    def build(self) -> Network:
        if self.point_width:
            return PointNetwork(
                self.channels, len(self.classes), self.variant, self.point_width, self.shape_scales
            )
        return VoxelNetwork(self.channels, len(self.classes), self.variant)

    def to_metadata(self) -> dict[str, str]:
        features = [{k: v for k, v in asdict(f).items() if v is not None} for f in self.features]
        classes = [{"name": name, "codes": codes} for name, codes in self.classes.items()]
        return {
            "format_version": str(FORMAT_VERSION),
            "architecture": json.dumps({"family": "MinkUNet", **asdict(self.variant)}),
            "voxel_size": json.dumps(self.voxel_size),
            "features": json.dumps(features, ensure_ascii=False),
            "classes": json.dumps(classes, ensure_ascii=False),
            "label_field": self.label_field,
            "density": json.dumps(self.density),
            "point_width": json.dumps(self.point_width),
            "views": json.dumps([view._asdict() for view in self.views]),
            "up": self.up,
            "profile": json.dumps(self.profile and asdict(self.profile)),
            "shape_scales": json.dumps(self.shape_scales),
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> ModelSpec:
        fields = dict(json.loads(metadata["architecture"]))
        if (family := fields.pop("family")) != "MinkUNet":
            raise InputError(f"unknown architecture {family!r}")
        fields.update(planes=tuple(fields["planes"]), depths=tuple(fields["depths"]))
        spec = cls(
            variant=Variant(**fields),
            voxel_size=float(metadata["voxel_size"]),
            features=tuple(Feature(**entry) for entry in json.loads(metadata["features"])),
            classes=Classes({c["name"]: c["codes"] for c in json.loads(metadata["classes"])}),
            label_field=metadata["label_field"],
            density=float(metadata["density"]),
        )
        if metadata["format_version"] == "1":
            return spec
        views = tuple(View(v["angle"], tuple(v["shift"])) for v in json.loads(metadata["views"]))
        spec = replace(spec, point_width=int(metadata["point_width"]), views=views)
        if metadata["format_version"] == "2":
            return spec
        if profile := json.loads(metadata["profile"]):
            entries = {k: tuple(v) if isinstance(v, list) else v for k, v in dict(profile).items()}
            spec = replace(spec, profile=TrainingProfile(**entries))  # type: ignore[arg-type]
        return replace(spec, up=metadata["up"], shape_scales=int(metadata["shape_scales"]))


def model_path(run: PathLike) -> Path:
    """The model file that ``run``, a folder or the file itself, stands for."""
    path = Path(run)
    return path / MODEL_NAME if path.is_dir() else path


def save_model(path: Path, spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
    write_tensors(path, weights, spec.to_metadata())


def load_model(run: PathLike) -> tuple[ModelSpec, Network]:
    """The model on the CPU."""
    path = model_path(run)
    weights, metadata = read_tensors(path)
    with naming(path):
        version = metadata.get("format_version")
        if version is None:
            raise InputError("not a sparseconv model: its metadata have no format version")
        if version not in map(str, range(1, FORMAT_VERSION + 1)):
            raise InputError(
                f"the model has format version {version}, and this sparseconv reads up to "
                f"{FORMAT_VERSION}; upgrade sparseconv"
            )
        try:
            spec = ModelSpec.from_metadata(metadata)
            # Without storage, no random numbers are drawn and absurd sizes allocate nothing.
            with torch.device("meta"):
                network = spec.build()
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the model's metadata are damaged ({error!r})") from error
        if _layout(weights) != _layout(network.state_dict()):
            raise InputError("the model's weights do not fit the architecture in its metadata")
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise InputError("the model has non-finite weights")
        network.to_empty(device="cpu").load_state_dict(weights)
    return spec, network


def _layout(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as stream:
        stream.write(safetensors.torch.save(on_host, {**metadata, "sha256": digest(on_host)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    if not path.is_file():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    with naming(path):
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                names = file.keys()
                # Copies, since Windows cannot replace a file while it is mapped.
                tensors = {name: file.get_tensor(name).clone() for name in names}
        except safetensors.SafetensorError as error:
            raise InputError(f"not a safetensors file, or a damaged one ({error})") from error
        if "sha256" in metadata and metadata["sha256"] != digest(tensors):
            raise InputError("the file is damaged: its weights do not match their checksum")
    return tensors, metadata


def digest(tensors: Mapping[str, Tensor]) -> str:
    checksum = hashlib.sha256()
    for name in sorted(tensors):
        checksum.update(tensors[name].cpu().reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
