"""Time sparseconv-run beside the optimised model, and check its results and its memory.

    python benchmarks/deploy.py RUNNER [--scene FILE@METRES] [--device cpu] [--sweeps N] [--onnx]

The network is MinkUNet34C, in fp16 on a GPU and in fp32 on the CPU. As in race.py, a GPU's runs
cycle through views of the scene, from coordinates and features on the device to logits there.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import scenes
import timing
import torch
from torch import Tensor

import sparseconv as sc

from networks import CLASSES, IN_CHANNELS

Cloud = tuple[Tensor, Tensor]  # features and coords


class Runner:
    def __init__(self, executable: str, program: Path, device: str) -> None:
        self.program, self.device = program, device
        self.out = program.with_name("out.safetensors")
        threads = str(torch.get_num_threads())
        self.command = [executable, program, "--device", device, "--threads", threads]

    def start(self, clouds: list[Cloud], *options: str) -> subprocess.Popen[str]:
        paths = [self.program.with_name(f"{index}.safetensors") for index in range(len(clouds))]
        for path, (features, coords) in zip(paths, clouds, strict=True):
            safetensors.torch.save_file({"features": features.cpu(), "coords": coords.cpu()}, path)
        others = [word for path in paths[1:] for word in ("--also", path)]
        command = [*self.command, paths[0], self.out, *others, *options]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def result(self, cloud: Cloud) -> Tensor:
        finish(self.start([cloud]))
        return safetensors.torch.load(self.out.read_bytes())["features"]

    def memory_of(self, process: subprocess.Popen[str]) -> tuple[int, int]:
        """Its resident bytes, and those in use on the whole GPU."""
        pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
        free, total = torch.cuda.mem_get_info() if self.device == "cuda" else (0, 0)
        return pages * 4096, total - free


def finish(process: subprocess.Popen[str]) -> str:
    printed = process.communicate()[0]
    if process.returncode:
        raise SystemExit(f"the runner failed with status {process.returncode}")
    return printed


def other_clouds(
    scene: scenes.Scene, example: Tensor, voxels: int, device: str
) -> dict[str, Tensor]:
    moved = example.clone()
    moved[:, 1:] -= example[:, 1:].amax(0) // 2
    larger = scenes.resized(scene, 10 * voxels, device).coords
    return {"empty": example[:0], "one voxel": example[:1], "negative": moved, "ten times": larger}


def median_ms(run: Callable[[Cloud], Any], clouds: list[Cloud], device: str, steps: int) -> float:
    times = []
    for cloud in itertools.islice(itertools.cycle(clouds), len(clouds) + steps):
        start = time.perf_counter()
        run(cloud)
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(clouds) :]) * 1e3


def time_runner(runner: Runner, clouds: list[Cloud], sweeps: int) -> None:
    process, samples = runner.start(clouds, "--time", str(sweeps)), []
    while process.poll() is None:
        samples.append(runner.memory_of(process))
        time.sleep(0.05)
    print(f"the runner, over {sweeps} sweeps:", *finish(process).splitlines(), sep="\n  ")
    for share in (0.5, 0.7, 0.9):
        resident, gpu = (size / 2**20 for size in samples[int(share * len(samples))])
        print(f"  at {share:.0%} of its life: {resident:.1f} MB resident, {gpu:.0f} MB on the GPU")


def time_onnx(model: Any, clouds: list[Cloud], steps: int, path: Path) -> None:
    import onnxruntime

    sc.export_onnx(model, sc.SparseTensor(*clouds[0]), path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, found = onnxruntime.InferenceSession(path, options), []

    def run(cloud: Cloud) -> None:
        given = {"features": cloud[0].numpy(), "coords": cloud[1].numpy()}
        found[:] = cloud, torch.from_numpy(session.run(["out_features"], given)[0])

    ms = median_ms(run, clouds, "cpu", steps)
    want = model(sc.SparseTensor(*found[0])).features
    error = (found[1] - want).abs().max()
    print(
        f"ONNX Runtime: {ms:.3f} ms, at most {error:.1e} from logits up to {want.abs().max():.2f}"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runner", help="the path of sparseconv-run")
    scenes.add_option(parser)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sweeps", type=int, help="timed runs: 2000 on a GPU, 3 on the CPU")
    parser.add_argument("--onnx", action="store_true", help="also time ONNX Runtime, on the CPU")
    arguments = parser.parse_args()
    device, on_gpu = arguments.device, arguments.device == "cuda"
    if arguments.onnx and on_gpu:
        parser.error("--onnx needs --device cpu")
    dtype, sweeps = (
        torch.float16 if on_gpu else torch.float32,
        arguments.sweeps or (2000 if on_gpu else 3),
    )
    torch.manual_seed(0)
    model = sc.models.MinkUNet34C(IN_CHANNELS, CLASSES).to(device, dtype).eval()
    print(timing.machine(device))

    def with_features(coords: Tensor) -> Cloud:
        return torch.randn(len(coords), IN_CHANNELS).to(device, dtype), coords

    for scene in scenes.load(arguments.scene):
        views = scenes.views(scene, 1, device)[: None if on_gpu else 1]
        clouds = [with_features(view.coords) for view in views]
        voxels = len(views[0].coords) if on_gpu else 2000
        example = scenes.resized(scene, voxels, device).coords
        print(
            f"{scene.name}: {len(clouds)} views, of up to {max(len(c) for _, c in clouds)} voxels"
        )
        with tempfile.TemporaryDirectory() as folder:
            runner = Runner(arguments.runner, Path(folder, "program.safetensors"), device)
            sc.save_program(model, sc.SparseTensor(*with_features(example)), runner.program)
            time_runner(runner, clouds, sweeps)
            fast, loaded = sc.optimize_for_inference(model), sc.load_program(runner.program, device)
            for name, net in (("the optimised model", fast), ("load_program", loaded)):
                ms = median_ms(
                    lambda c, n=net: n(sc.SparseTensor(*c)), clouds, device, min(sweeps, 240)
                )
                print(f"{name}: {ms:.3f} ms")
            for name, coords in other_clouds(scene, example, voxels, device).items():
                cloud = with_features(coords)
                want = fast(sc.SparseTensor(*cloud)).features
                assert torch.equal(loaded(*cloud).features, want), f"load_program differs on {name}"
                assert torch.equal(runner.result(cloud), want.cpu()), (
                    f"the runner differs on {name}"
                )
                print(f"{name} ({len(coords)} voxels): both give the optimised model's bits")
            if arguments.onnx:
                time_onnx(model, clouds, 1, Path(folder, "model.onnx"))


if __name__ == "__main__":
    main()
