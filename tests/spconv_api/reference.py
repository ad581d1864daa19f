"""Inputs, and spconv's definitions in loops that share no code with the library."""

import itertools

import torch

import sparseconv.spconv.pytorch as spconv

from support import random_coords, sites_of


def tensor(device, rows=60, channels=3, shape=(7, 8, 6), batch_size=2, repeats=0):
    """In float64. With ``repeats``, so many more rows stand on the first few sites."""
    indices = random_coords(rows, max(shape), len(shape), batch_size)
    indices = indices[(indices[:, 1:] < torch.tensor(shape)).all(1)]
    if repeats:
        indices = torch.cat([indices, indices[torch.randint(repeats, (repeats,)) % len(indices)]])
        indices = indices[torch.randperm(len(indices))]
    features = torch.randn(len(indices), channels, dtype=torch.float64).to(device).requires_grad_()
    return spconv.SparseConvTensor(features, indices.to(device), shape, batch_size)


def on(device, layer):
    return layer.to(device, torch.float64)


def rebuilt(x):
    """The same features and indices, with no key and nothing that a layer has seen."""
    return spconv.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


def pairs_of(layer, inputs, outputs):
    """The tap, input row and output row of each pair, from the indices on both sides."""
    near, far = (outputs, inputs) if layer.transposed else (inputs, outputs)
    rows, found = {}, []
    for row, site in enumerate(sites_of(near)):
        rows.setdefault(site, []).append(row)
    stride, padding = layer.stride, layer.padding
    if layer.subm:
        stride = [1] * layer.ndim
        padding = [k // 2 * d for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    for tap, steps in enumerate(itertools.product(*map(range, layer.kernel_size))):
        for row, (sample, *at) in enumerate(sites_of(far)):
            axes = zip(at, stride, padding, steps, layer.dilation, strict=True)
            site = (sample, *(o * s - p + t * d for o, s, p, t, d in axes))
            others = rows.get(site, [])
            if layer.subm:
                others = [row] if site == (sample, *at) else others[:1]
            found += [(tap, row, j) if layer.transposed else (tap, j, row) for j in others]
    return found


def convolved(features, weight, bias, pairs, rows):
    taps, inputs, outputs = torch.tensor(pairs, dtype=torch.int64).view(-1, 3).T
    matrices = weight.flatten(1, -2)[:, taps]
    terms = torch.einsum("opi,pi->po", matrices, features[inputs])
    return terms.new_zeros(rows, len(weight)).index_add(0, outputs, terms) + bias
