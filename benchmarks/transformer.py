"""The four curve orders of a scene, and the steps of `PointTransformerV3`.

    python benchmarks/transformer.py [--scene FILE[:ARRAY]@METRES] [--profile]

Every call starts from fresh coordinates. "Bookkeeping" replays by itself all the ordering, cutting
into patches and gathering of a training step, forward and backward. Its time includes the host's,
most of which a real step hides behind its kernels.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import scenes
import timing
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sparseconv as sc
from sparseconv.backends.contract import Sites
from sparseconv.functional.attention import permuted
from sparseconv.geometry.partition import Scope

CHANNELS, CLASSES = 6, 20
CURVES = list(itertools.product(("z", "hilbert"), ((0, 1, 2), (1, 0, 2))))


def fresh(grid: sc.Grid) -> sc.Grid:
    """The same sites with nothing cached, and without the time to check them again."""
    return sc.Grid._of(Sites(grid.coords), grid.stride, grid.batch_size)


def four_orders(grid: sc.Grid) -> list[Tensor]:
    grid = fresh(grid)
    orders = [grid.order(*curve) for curve in CURVES]
    if grid.device.type == "cuda":
        torch.cuda.synchronize()
    return orders


def bookkeeping(model: torch.nn.Module, step: Callable[[], Any]) -> Callable[[], None]:
    """What the attention layers do in ``step``, less their arithmetic."""
    calls = []

    def note(layer: Any, args: Any, given: Any) -> None:
        scope = Scope(None, 0, layer.patch, given["curve"], given["axes"])
        calls.append((args[0].grid, args[0].features.detach().requires_grad_(), scope))

    layers = (layer for layer in model.modules() if isinstance(layer, sc.nn.Attention))
    hooks = [layer.register_forward_pre_hook(note, with_kwargs=True) for layer in layers]
    step()
    for hook in hooks:
        hook.remove()

    def replay() -> None:
        grids, inputs, outputs = {}, [], []
        for grid, feats, scope in calls:
            if grid.stride not in grids:
                grids[grid.stride] = fresh(grid)
            rows, runs = scope.partition("replay", grids[grid.stride])
            if feats.is_cuda:
                runs.calls(2 * len(rows))
            else:
                runs.padding()
            inputs.append(feats)
            outputs.append(permuted(permuted(feats, rows), rows, undoes=True))
        torch.autograd.grad(outputs, inputs, inputs)

    return replay


def profile(step: Callable[[], Any], device: str, lines: int) -> None:
    with torch.profiler.profile() as recorded:
        step()
        if device == "cuda":
            torch.cuda.synchronize()
    kind = torch.autograd.DeviceType.CUDA if device == "cuda" else torch.autograd.DeviceType.CPU
    times = [
        (each.self_device_time_total or each.self_cpu_time_total, each.count, each.key)
        for each in recorded.key_averages()
        if each.device_type == kind and "Optimizer" not in each.key
    ]
    total, launches = sum(each[0] for each in times), sum(each[1] for each in times)
    print(f"    {launches} kernels take {total / 1e3:.3f} ms")
    for micros, count, name in sorted(times, reverse=True)[:lines]:
        print(f"    {micros / 1e3:8.3f} ms {micros / total:4.0%} {count:5} x {name[:150]}")


def steps(scene: scenes.Scene, size: int, args: argparse.Namespace) -> None:
    device, is_gpu = args.device, args.device == "cuda"
    views = [view.coords for view in scenes.views(scene, size, device)[: scenes.WHOLE_VIEWS]]
    features = [torch.randn(len(view), CHANNELS, device=device) for view in views]
    labels = [torch.randint(CLASSES, (len(view),), device=device) for view in views]
    turns = itertools.cycle(zip(features, views, labels, strict=True))
    with torch.device(device):
        model = sc.models.PointTransformerV3(CHANNELS, CLASSES)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def run(net: torch.nn.Module) -> None:
        feats, coords, truth = next(turns)
        with torch.autocast(device, torch.float16, enabled=is_gpu):
            logits = net(sc.SparseTensor(feats, coords)).features
            loss = torch.nn.functional.cross_entropy(logits, truth)
        if loss.requires_grad:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def report(name: str, step: Callable[[], Any]) -> float:
        if is_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            for _ in views:
                step()
        ms = timing.milliseconds(step, device, args.seconds)
        peaks = torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved
        memory = [f"{peak() / 2**20:6.0f} MB" for peak in peaks if is_gpu]
        print(f"  {name:34} {ms:8.1f} ms ", " allocated, reserved ".join(memory), flush=True)
        return ms

    print(f"batch {size}: {len(views[0])} voxels")
    whole = report("training step", lambda: run(model))
    replay = bookkeeping(model, lambda: run(model))
    part = timing.milliseconds(replay, device, args.seconds / 4)
    print(f"  {'bookkeeping':34} {part:8.1f} ms  {part / whole:.1%} of the step")
    if args.profile:
        profile(replay, device, 6)
        profile(lambda: run(model), device, 32)
    del replay
    if is_gpu:
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            report("the step without FlashAttention", lambda: run(model))
    trained = sc.optimize_for_training(model)
    report("the step, optimised", lambda: run(trained))
    trained = sc.optimize_for_inference(model.eval(), dtype=torch.float16 if is_gpu else None)
    with torch.no_grad():
        report("inference", lambda: run(model))
        report("inference, optimised", lambda: run(trained))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    scenes.add_option(parser)
    parser.add_argument("--batch", type=int, nargs="*", default=[4, 1], help="the sizes to time")
    parser.add_argument("--seconds", type=float, default=0.8, help="spent on each figure")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels")
    args = parser.parse_args()

    print(timing.machine(args.device))
    for scene in scenes.load(args.scene):
        grid = sc.Grid(scenes.views(scene, 1, args.device)[0].coords)
        ms = timing.milliseconds(lambda grid=grid: four_orders(grid), args.device, args.seconds / 2)
        print(f"{scene.name}: four orders of {len(grid)} voxels take {ms:.3f} ms", flush=True)
        if args.profile:
            profile(lambda grid=grid: four_orders(grid), args.device, 9)
        for size in args.batch:
            steps(scene, size, args)


if __name__ == "__main__":
    main()
