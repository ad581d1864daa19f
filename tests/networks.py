"""Networks for the tests: the layers that `support.EveryLayer` lacks, and MinkowskiEngine's."""

import torch
from torch import nn

import sparseconv as sc
import sparseconv.minkowski as ME
import sparseconv.spconv.pytorch as spconv
from sparseconv.minkowski.modules.resnet_block import BasicBlock, Bottleneck
from sparseconv.minkowski.modules.senet_block import SEBasicBlock


def positions(coords):
    """As real numbers: exactly, on a device that has float64."""
    return coords.double() if coords.is_cpu or coords.is_cuda else coords.float()


class MoreLayers(nn.Module):
    """Called like `support.EveryLayer`."""

    def __init__(self):
        super().__init__()
        layers, skewed = sc.nn, sc.nn.Kernel([(0, 0, 0), (2, 0, -1), (0, 1, 0)])
        self.stem = layers.Sequential(
            layers.Conv3d(5, 6, sc.nn.Kernel.cross(3)),
            layers.GroupNorm(2, 6),
            layers.GELU(),
            layers.Conv3d(6, 6, 3, groups=6),
            layers.LayerNorm(6),
            layers.Conv3d(6, 9, skewed, groups=3, bias=False),
            layers.SyncBatchNorm(9, eps=0.1),
            nn.Tanh(),
        )
        self.down = layers.Sequential(layers.Conv3d(9, 9, 2, 2), layers.InstanceNorm(9, eps=0.1))
        self.grow, self.unpool = layers.ConvTranspose3d(9, 9, 2, 2, expand=True), layers.Unpool3d(2)
        self.pool, self.head = layers.GlobalAvgPool(), layers.Conv3d(18, 3, 1)

    def forward(self, x):
        x = self.stem(x)
        coarse, batch = self.down(x), x.coords[:, 0]
        grown = self.grow(coarse)
        grown = (
            sc.union([sc.prune(grown, grown.coords[:, 1] % 2 == 0), x]) - self.unpool(coarse) * x
        )
        points = positions(x.coords[:, 1:]) - 0.25 * (x.coords[:, 1:] % 2)
        spread = sc.interpolate(grown, points, 1, batch=batch)
        y = x.with_features(spread + sc.devoxelize(coarse, points, 1, batch=batch))
        summary = self.pool(y)
        return self.head(sc.cat([y, sc.broadcast(summary, y)])).features, summary.features


class AttentionLayers(nn.Module):
    """Called like `support.EveryLayer`."""

    period = 8  # the Z curve orders a cloud of that size alike in every such block

    def __init__(self):
        super().__init__()
        layers = sc.nn
        self.stem, self.down = layers.Linear(5, 6), layers.Conv3d(6, 6, 2, 2)
        self.windows = layers.Attention(6, 2, window=(4, 2, 8), shift=(1, 0, -3))
        self.patches = layers.Attention(6, 3, patch=300, axes=(2, 0, 1), bias=False)
        self.samples, self.unpool = layers.Attention(6, 1), layers.Unpool3d(2)
        self.pool, self.head = layers.GlobalAvgPool(), layers.Linear(9, 3)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.windows(x)
        x = x + self.patches(x) + self.unpool(self.samples(self.down(x)))
        q, k = x.features.unflatten(1, (2, 1, 3)).unbind(1)
        y = sc.cat([x, x.with_features(sc.attention(q, k, q, x.grid, patch=7)[:, 0])])
        return self.head(y).features, self.pool(y).features


class ResamplingLayers(nn.Module):
    """Called like `support.EveryLayer`. It also has arithmetic and selection."""

    def __init__(self):
        super().__init__()
        layers = sc.nn
        self.stem, self.mix = layers.Conv3d(5, 3, 3), layers.Linear(24, 24)
        self.fold, self.unfold = layers.SpaceToChannel(2), layers.ChannelToSpace(2)
        self.subdivide, self.pool = layers.Subdivide(2), layers.GlobalAvgPool()
        self.head = layers.Conv3d(9, 3, 1)

    def forward(self, x):
        x = self.stem(x)
        coarse = self.mix(self.fold(x))
        grown = self.unfold(coarse) + self.subdivide(coarse[:, 1:4])
        grown = grown[grown.grid.holds(x.grid)]
        points, batch = positions(x.coords[:, 1:]) + 0.5, x.coords[:, 0]
        means = sc.voxelize(points, x.features, 1, batch=batch, onto=coarse).tensor
        cells = coarse.coords[x.grid.cells(coarse.grid)]
        sums = sc.SparseTensor(x.features, cells, stride=2, batch_size=x.batch_size, reduce="sum")
        y = (1 - x * self.pool(x).features) / 2
        y = sc.cat([y, grown, self.subdivide(means + sums / 8, onto=x)])
        y = y.sample(slice(None, None, -1))[::-1]
        return self.head(y[::-1].sample(slice(None, None, -1))).features, self.pool(
            y
        ).features.flip(0)


class MinkowskiLayers(nn.Module):
    """Called like `support.EveryLayer`, on a native tensor."""

    def __init__(self):
        super().__init__()
        cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
        self.stem = nn.Sequential(
            ME.MinkowskiLinear(5, 6),
            ME.MinkowskiToSparseTensor(),
            ME.MinkowskiConvolution(6, 6, kernel_generator=cross, bias=True),
            ME.MinkowskiChannelwiseConvolution(6, 3, bias=True, dimension=3),
            ME.MinkowskiELU(),
        )
        self.block = SEBasicBlock(6, 6, reduction=2, D=3)
        self.down = ME.MinkowskiStackCat(
            ME.MinkowskiConvolution(6, 3, 2, 2, dimension=3),
            ME.MinkowskiAvgPooling(2, 2, dimension=3),
            ME.MinkowskiStackMean(
                ME.MinkowskiSumPooling(3, 2, dimension=3), ME.MinkowskiMaxPooling(3, 2, dimension=3)
            ),
        )
        self.up = ME.MinkowskiConvolutionTranspose(15, 3, 3, 2, dimension=3)
        self.grow = ME.MinkowskiGenerativeConvolutionTranspose(15, 3, 2, 2, dimension=3)
        self.narrow = ME.MinkowskiConvolution(15, 3, 1, bias=True, dimension=3)
        self.unpool = ME.MinkowskiPoolingTranspose(2, 2, dimension=3)
        self.norm = ME.MinkowskiInstanceNorm(3)
        self.norm.eps = 0.1  # a sample of two voxels would otherwise overflow float16
        self.prune, self.union = ME.MinkowskiPruning(), ME.MinkowskiUnion()
        self.summaries = ME.MinkowskiStackCat(
            ME.MinkowskiGlobalAvgPooling(),
            ME.MinkowskiGlobalSumPooling(),
            ME.MinkowskiGlobalMaxPooling(),
        )

    def forward(self, x):
        field = ME.TensorField(x.features, positions(x.coords))
        coarse = self.down(self.block(self.stem(field)))
        grown = self.grow(coarse)
        y = self.unpool(self.narrow(coarse))
        y = self.up(coarse) + y * self.norm(y)
        y = self.union(y, self.prune(grown, grown.C[:, 1] % 2 == 0))
        points = y.slice(field) + y.interpolate(field)
        summary = self.summaries(points) / 64  # sums too large for bfloat16 to give their sines
        by_sample = summary.F.new_zeros(x.batch_size, 9)
        return points.F, by_sample.index_copy(0, summary.C[:, 0].long(), summary.F)


class SpconvLayers(nn.Module):
    """Called like `support.EveryLayer`, on a native tensor. Some of its rows share a site."""

    def __init__(self):
        super().__init__()
        self.stem = spconv.SparseSequential(
            spconv.SubMConv3d(5, 6, 3, indice_key="fine"), nn.BatchNorm1d(6, 0.1), nn.Tanh()
        )
        self.down = spconv.SparseSequential(
            spconv.ConcatTable()
            .add(spconv.SparseConv3d(6, 3, 3, 2, 1, indice_key="down"))
            .add(spconv.SparseAvgPool3d(3, 2, 1))
            .add(spconv.SparseMaxPool3d(3, 2, 1)),
            spconv.JoinTable(),
            spconv.SubMConv3d(15, 4, 1),
            spconv.SparseConvTranspose3d(4, 4, 2, 2, indice_key="up"),
            spconv.SubMConv3d(4, 4, (1, 3, 3), dilation=2),
            spconv.SparseInverseConv3d(4, 4, 2, "up"),
            spconv.SparseInverseConv3d(4, 6, 3, "down"),
        )
        self.head = spconv.SubMConv3d(6, 3, 3, indice_key="fine")
        self.summaries = nn.ModuleList([spconv.SparseGlobalAvgPool(), spconv.SparseGlobalMaxPool()])

    def forward(self, x):
        coords, features = x.coords.long(), x.features
        if len(coords):  # into the shape, by whole cells of the coarse level
            coords[:, 1:] -= coords[:, 1:].amin(0) // 4 * 4
        if not coords.is_meta:
            twice = torch.nonzero(coords[:, 1] % 2 == 0)[:, 0]
            coords = torch.cat([coords, coords[twice]])
            features = torch.cat([features, features.index_select(0, twice) / 2])
        y = self.stem(spconv.SparseConvTensor(features, coords.int(), [24] * 3, x.batch_size))
        y = self.head(self.down(y) + y)
        summaries = [y.dense().flatten(2).mean(2) * 64, *(pool(y) for pool in self.summaries)]
        return y.features[: len(x)], torch.cat(summaries, 1)


def _stage(block, width, planes, depth, stride=1):
    out, shortcut = planes * block.expansion, None
    if stride > 1 or width != out:
        conv = ME.MinkowskiConvolution(width, out, 1, stride, dimension=3)
        shortcut = nn.Sequential(conv, ME.MinkowskiBatchNorm(out))
    rest = (block(out, planes, dimension=3) for _ in range(depth - 1))
    first = block(width, planes, stride, downsample=shortcut, dimension=3)
    return nn.Sequential(first, *rest), out


class MinkUNet(ME.MinkowskiNetwork):
    """The layout of MinkowskiEngine's example, in the shape of one of our variants."""

    def __init__(self, in_channels, classes, variant):
        super().__init__(3)
        block, width = Bottleneck if variant.bottleneck else BasicBlock, variant.stem
        self.conv0p1s1 = ME.MinkowskiConvolution(in_channels, width, variant.stem_size, dimension=3)
        self.bn0, self.relu = ME.MinkowskiBatchNorm(width), ME.MinkowskiReLU(inplace=True)
        self.steps, skips = [], []
        for i, (planes, depth) in enumerate(zip(variant.planes, variant.depths, strict=True)):
            if i < 4:
                skips.append(width)
                names = f"conv{i + 1}p{2**i}s2", f"bn{i + 1}", f"block{i + 1}"
                conv = ME.MinkowskiConvolution(width, width, 2, 2, dimension=3)
            else:
                names = f"convtr{i}p{2 ** (8 - i)}s2", f"bntr{i}", f"block{i + 1}"
                conv = ME.MinkowskiConvolutionTranspose(width, planes, 2, 2, dimension=3)
                width = planes + skips.pop()
            blocks, width = _stage(block, width, planes, depth)
            norm = ME.MinkowskiBatchNorm(conv.out_channels)
            for name, module in zip(names, (conv, norm, blocks), strict=True):
                self.add_module(name, module)
            self.steps.append(names)
        self.final = ME.MinkowskiConvolution(width, classes, 1, bias=True, dimension=3)

    def forward(self, x):
        x, skips = self.relu(self.bn0(self.conv0p1s1(x))), []
        for i, names in enumerate(self.steps):
            conv, norm, blocks = (getattr(self, name) for name in names)
            skips += [x] * (i < 4)
            x = self.relu(norm(conv(x)))
            x = blocks(x if i < 4 else ME.cat(x, skips.pop()))
        return self.final(x)


def resnet(in_channels, classes, block, depths):
    """The layout of MinkowskiEngine's example classifier."""
    net, width = nn.Sequential(), 64
    stem = ME.MinkowskiConvolution(in_channels, width, 3, 2, dimension=3)
    net.conv1 = nn.Sequential(stem, ME.MinkowskiInstanceNorm(width))
    for i, depth in enumerate(depths):
        blocks, width = _stage(block, width, 64 << i, depth, 2)
        net.add_module(f"layer{i + 1}", blocks)
    last = ME.MinkowskiConvolution(width, width, 3, 3, dimension=3)
    net.conv5 = nn.Sequential(ME.MinkowskiDropout(), last, ME.MinkowskiInstanceNorm(width))
    net.glob_pool, net.final = ME.MinkowskiGlobalMaxPooling(), ME.MinkowskiLinear(width, classes)
    return net


def small_variant(bottleneck=False):
    return sc.models.Variant((8, 8, 16, 16, 16, 8, 8, 8), (1, 2, 1, 1) * 2, 8, 3, bottleneck)


def minkowski(x):
    """The tensor ``x``, in a manager of its own."""
    return ME.SparseTensor(x.features, x.coords, list(x.stride))


def spconv_tensor(x, shape=None):
    """The tensor ``x``, in the least shape that holds it unless one is given."""
    shape = x.coords[:, 1:].amax(0) + 1 if shape is None else shape
    return spconv.SparseConvTensor(x.features, x.coords.clone(), shape, x.batch_size)


def spconv_unit(conv):
    norm = nn.BatchNorm1d(conv.out_channels, eps=1e-3, momentum=0.01)
    return spconv.SparseSequential(conv, norm, nn.ReLU())


class SpconvBlock(spconv.SparseModule):
    """A residual block, as detectors spell it."""

    def __init__(self, width, key=None):
        super().__init__()
        self.conv1, self.conv2 = (
            spconv.SubMConv3d(width, width, 3, padding=1, indice_key=key) for _ in range(2)
        )
        self.bn1, self.bn2, self.relu = nn.BatchNorm1d(width), nn.BatchNorm1d(width), nn.ReLU()

    def forward(self, x):
        out = self.conv1(x)
        out = out.replace_feature(self.bn1(out.features))
        out = self.conv2(out.replace_feature(self.relu(out.features)))
        out = out.replace_feature(self.bn2(out.features))
        return out.replace_feature(self.relu(out.features + x.features))


class SpconvUNet(spconv.SparseModule):
    """Two levels below the input's, whose layers of size 2 drop the cells at an odd edge."""

    def __init__(self, in_channels, classes, width=8):
        super().__init__()
        self.stem = spconv_unit(spconv.SubMConv3d(in_channels, width, 3, indice_key="subm0"))
        self.downs, self.ups, self.tails = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level in range(2):
            down = spconv.SparseConv3d(width, width, 2, 2, bias=False, indice_key=f"down{level}")
            self.downs.append(
                spconv.SparseSequential(spconv_unit(down), SpconvBlock(width, f"subm{level + 1}"))
            )
            self.ups.append(
                spconv_unit(spconv.SparseInverseConv3d(width, width, 2, f"down{level}"))
            )
            tail = spconv.SubMConv3d(2 * width, width, 3, indice_key=f"subm{level}")
            self.tails.append(spconv_unit(tail))
        self.head = spconv.SubMConv3d(width, classes, 1)

    def forward(self, x):
        x, skips = self.stem(x), []
        for down in self.downs:
            skips.append(x)
            x = down(x)
        for up, tail in zip(self.ups[::-1], self.tails[::-1], strict=True):
            x = up(x)
            x = tail(x.replace_feature(torch.cat((x.features, skips.pop().features), dim=1)))
        return self.head(x)


def randomised(net):
    for module in net.modules():
        if isinstance(module, nn.BatchNorm1d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                if tensor is not None:
                    torch.nn.init.uniform_(tensor, 0.5, 1.5)
    return net
