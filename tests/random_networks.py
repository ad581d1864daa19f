"""Seeded networks as users write them: with branches, shared layers and torch's own operations."""

import random

import torch
import torch.nn.functional as F
from torch import nn

import sparseconv as sc
import sparseconv.minkowski as ME
import sparseconv.spconv.pytorch as spconv

CHANNELS = 4


class Native:
    """Stock layers of `sparseconv.nn`."""

    def given(self, x):
        return x

    def features(self, x):
        return x.features

    def replace(self, x, features):
        return x.with_features(features)

    def conv(self, rng, a, b, size, stride=1):
        groups = rng.choice([1, 1, 1, *(g for g in (2, a) if a % g == b % g == 0)])
        dilation = rng.choice([1, 1, 2]) if stride == 1 else 1
        return sc.nn.Conv3d(
            a, b, size, stride, dilation=dilation, groups=groups, bias=rng.random() < 0.4
        )

    def up(self, a, b, size):
        return sc.nn.ConvTranspose3d(a, b, size, 2)

    def grow(self, a, b):
        return sc.nn.Conv3d(a, b, 3, 2, expand=True)

    def pool(self, kind, size, stride):
        return getattr(sc.nn, f"{kind}Pool3d")(size, stride)

    def unpool(self, channels):
        return sc.nn.Unpool3d(2)

    def summary(self, kind):
        return getattr(sc.nn, f"Global{kind}Pool")()

    def norm(self, channels, **settings):
        return sc.nn.BatchNorm(channels, **settings)

    def linear(self, a, b):
        return sc.nn.Linear(a, b)

    def activation(self, name, **settings):
        return getattr(sc.nn, name)(**settings)

    def add(self, a, b, in_place):
        return a + b

    def cat(self, parts):
        return sc.cat(parts)


class Minkowski(Native):
    def given(self, x):
        return ME.SparseTensor(x.features, x.coords)

    def replace(self, x, features):
        return ME.SparseTensor(features, None, 1, x.coordinate_map_key, x.coordinate_manager)

    def conv(self, rng, a, b, size, stride=1):
        if a == b and rng.random() < 0.2:
            return ME.MinkowskiChannelwiseConvolution(a, size, stride, bias=True, dimension=3)
        return ME.MinkowskiConvolution(a, b, size, stride, bias=rng.random() < 0.4, dimension=3)

    def up(self, a, b, size):
        return ME.MinkowskiConvolutionTranspose(a, b, size, 2, dimension=3)

    def grow(self, a, b):
        return ME.MinkowskiConvolution(a, b, 3, expand_coordinates=True, dimension=3)

    def pool(self, kind, size, stride):
        return getattr(ME, f"Minkowski{kind}Pooling")(size, stride, dimension=3)

    def unpool(self, channels):
        return ME.MinkowskiPoolingTranspose(2, 2, dimension=3)

    def summary(self, kind):
        return getattr(ME, f"MinkowskiGlobal{kind}Pooling")()

    def norm(self, channels, **settings):
        return ME.MinkowskiBatchNorm(channels, **settings)

    def linear(self, a, b):
        return ME.MinkowskiLinear(a, b)

    def activation(self, name, **settings):
        return getattr(ME, f"Minkowski{name}")(**settings)

    def add(self, a, b, in_place):
        return a.__iadd__(b) if in_place else a + b

    def cat(self, parts):
        return ME.cat(*parts)


class OnFeatures(nn.Module):
    def __init__(self, front, layer):
        super().__init__()
        self.front, self.layer = front, layer

    def forward(self, x):
        return self.front.replace(x, self.layer(self.front.features(x)))


class Torch(Native):
    """torch's own layers on the features, as in code for spconv."""

    def norm(self, channels, **settings):
        return OnFeatures(self, nn.BatchNorm1d(channels, **settings))

    def linear(self, a, b):
        return OnFeatures(self, nn.Linear(a, b))

    def activation(self, name, **settings):
        return OnFeatures(self, getattr(nn, name)(**settings))

    def add(self, a, b, in_place):
        features = a.features
        if in_place:
            features += b.features
            return a
        return a.with_features(features + b.features)

    def cat(self, parts):
        return parts[0].with_features(torch.cat([part.features for part in parts], dim=1))


class Keyed(spconv.SparseModule):
    """A strided layer or an inverse, whose key is the extent of the coarser of its levels."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        x, extent = x.shadow_copy(), x.spatial_shape[0]
        self.layer.indice_key = key = extent if self.layer.inverse else extent // 2
        if not self.layer.inverse:
            x.indice_dict = {other: each for other, each in x.indice_dict.items() if other != key}
        return self.layer(x)


class Spconv(Torch):
    """All strided layers have one window, so that the tensors of a level have the same rows."""

    def given(self, x):
        return spconv.SparseConvTensor(x.features, x.coords, [8] * 3, x.batch_size)

    def features(self, x):
        return x if isinstance(x, torch.Tensor) else x.features

    def replace(self, x, features):
        return x.replace_feature(features)

    def conv(self, rng, a, b, size, stride=1):
        bias, dilation = rng.random() < 0.4, rng.choice([1, 1, 2])
        if stride > 1:
            return Keyed(spconv.SparseConv3d(a, b, 3, 2, 1, bias=bias))
        size = (1, 3, 3) if size == 2 else size
        return spconv.SubMConv3d(a, b, size, dilation=dilation, bias=bias)

    def up(self, a, b, size):
        return Keyed(spconv.SparseInverseConv3d(a, b, 3, None))

    def grow(self, a, b):
        return spconv.SparseConvTranspose3d(a, b, 3, 2, 1)

    def pool(self, kind, size, stride):
        layer = spconv.pool.SparseMaxPool if kind == "Max" else spconv.pool.SparseAvgPool
        return Keyed(layer(3, 3, 2, 1)) if stride > 1 else layer(3, 3, subm=True)

    def unpool(self, channels):
        return self.up(channels, channels, 3)

    def summary(self, kind):
        return spconv.SparseGlobalMaxPool() if kind == "Max" else spconv.SparseGlobalAvgPool()

    def norm(self, channels, **settings):
        return spconv.SparseSequential(nn.BatchNorm1d(channels, **settings))

    def activation(self, name, **settings):
        return spconv.SparseSequential(getattr(nn, name)(**settings))

    def add(self, a, b, in_place):
        return a.__iadd__(b) if in_place else a + b

    def cat(self, parts):
        return spconv.JoinTable()(parts)


FRONT_ENDS = {"nn": Native(), "minkowski": Minkowski(), "torch": Torch(), "spconv": Spconv()}
UNKNOWN = {
    "sine": lambda features: features.sin(),
    "across rows": lambda features: features - features.mean(0),
    "view": lambda features: features[:, :],
    "softmax": lambda features: F.softmax(features, 1),
}


class RandomNetwork(nn.Module):
    """Each step reads earlier tensors by their number. Gives features, of which some on each level.

    With ``unknown``, that share of the steps are operations that no recorder knows.
    """

    def __init__(self, front_end, seed, steps=14, unknown=0.1):
        super().__init__()
        self.front, self.layers, self.steps = FRONT_ENDS[front_end], nn.ModuleList(), []
        self._rng, self._forms, self._shared = random.Random(seed), [(0, CHANNELS)], {}
        self._unit(0, 0, self.front.conv(self._rng, CHANNELS, 8, 3), 8)
        for _ in range(steps):
            self._unknown() if self._rng.random() < unknown else self._known()
        kind, last = self._rng.choice(["Avg", "Sum", "Max"]), len(self._forms) - 1
        ends = [self.front.summary(kind), self.front.grow(self._forms[last][1], 3)]
        self.results = [
            last,
            self._rng.randrange(1, last),
            *(self._layer(last, end, None) for end in ends),
        ]
        del self._rng, self._shared

    def _step(self, form, *step):
        self._forms.append(form)
        self.steps.append(step)
        return len(self._forms) - 1

    def _layer(self, source, layer, form):
        self.layers.append(layer)
        return self._step(form, "layer", len(self.layers) - 1, source)

    def _partner(self, level, channels=None):
        fitting = [
            n for n, (at, c) in enumerate(self._forms) if at == level and channels in (c, None)
        ]
        return self._rng.choice(fitting) if fitting else None

    def _unit(self, source, level, layer, channels):
        """A layer, and maybe a norm, a residual and an activation, some of them in place."""
        rng, front, form = self._rng, self.front, (level, channels)
        residual, start = self._partner(level, channels), len(self._forms)
        value = self._layer(source, layer, form)
        if rng.random() < 0.7:
            settings = rng.choice(
                [{}, {}, {"momentum": None}, {"affine": False}, {"momentum": 0.3}]
            )
            norm = front.norm(channels, eps=0.01, **settings)
            value = self._layer(
                value, self._shared.setdefault(channels, norm) if rng.random() < 0.3 else norm, form
            )
        if residual is not None and rng.random() < 0.6:
            value = self._step(form, "add", rng.random() < 0.5, value, residual)
        if rng.random() < 0.8:
            name = rng.choice(
                ["ReLU"] * 5 + ["LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh"]
            )
            settings = {"inplace": rng.random() < 0.5} if "ReLU" in name else {}
            self._layer(value, front.activation(name, **settings), form)
        for number in range(start, len(self._forms) - 1):  # some of these may have been overwritten
            if rng.random() < 0.85:
                self._forms[number] = (None, None)

    def _source(self):
        known = [n for n, (level, _) in enumerate(self._forms) if level is not None]
        return self._rng.choice([known[-1], known[-1], self._rng.choice(known)])

    def _unknown(self):
        source = self._source()
        self._step(self._forms[source], "unknown", self._rng.choice([*UNKNOWN]), source)

    def _known(self):
        rng, front, source = self._rng, self.front, self._source()
        (level, a), b = self._forms[source], rng.choice([4, 8, 8, 5, 16])
        kind = rng.choice(["conv", "conv", "shared", "down", "pool", "up", "linear", "cat"])
        if kind == "cat" and a <= 16:
            other = self._partner(level)
            self._step((level, a + self._forms[other][1]), "cat", None, source, other)
        elif kind == "down" and level < 2:
            self._unit(source, level + 1, front.conv(rng, a, b, rng.choice([2, 3]), 2), b)
        elif kind == "pool":
            size, stride = rng.choice([(3, 1), (2, 2), (3, 2)][: 3 if level < 2 else 1])
            layer = front.pool(rng.choice(["Avg", "Sum", "Max"]), size, stride)
            self._layer(source, layer, (level + stride - 1, a))
        elif kind == "up" and level and rng.random() < 0.3:
            self._layer(source, front.unpool(a), (level - 1, a))
        elif kind == "up" and level:
            self._unit(source, level - 1, front.up(a, b, rng.choice([2, 3])), b)
        elif kind == "linear":
            self._unit(source, level, front.linear(a, b), b)
        elif kind == "shared":
            self._unit(source, level, self._shared.setdefault((a, a), front.conv(rng, a, a, 3)), a)
        else:
            self._unit(source, level, front.conv(rng, a, b, rng.choice([1, 2, 3, 3])), b)

    def forward(self, x):
        front, values = self.front, {0: self.front.given(x)}
        for number, (kind, setting, *sources) in enumerate(self.steps, 1):
            if kind == "layer":
                values[number] = self.layers[setting](values[sources[0]])
            elif kind == "add":
                values[number] = front.add(values[sources[0]], values[sources[1]], setting)
            elif kind == "cat":
                values[number] = front.cat([values[source] for source in sources])
            else:
                features = UNKNOWN[setting](front.features(values[sources[0]]))
                values[number] = front.replace(values[sources[0]], features)
            later = {n for step in self.steps[number:] for n in step[2:]} | {*self.results}
            values = {n: value for n, value in values.items() if n in later}
        return [front.features(values[number]) for number in self.results]
