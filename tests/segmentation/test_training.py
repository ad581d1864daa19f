import json
import tracemalloc
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from sparseconv.datasets import Classes, Scene, StreetScenes
from sparseconv.models import Variant
from sparseconv.segmentation import load, storage
from sparseconv.segmentation.model.checks import Conventions
from sparseconv.segmentation.model.features import Feature
from sparseconv.segmentation.model.file import ModelSpec, load_model
from sparseconv.segmentation.report.evaluation import evaluate
from sparseconv.segmentation.training import loop, scribbles
from sparseconv.segmentation.training.data import TrainingData
from sparseconv.segmentation.training.loop import Budget
from sparseconv.segmentation.training.recipe import Recipe
from sparseconv.segmentation.training.run_folder import RunFolder
from sparseconv.segmentation.training.train import Options, train
from sparseconv.segmentation.training.trainer import Trainer
from sparseconv.segmentation.training.transfer import transfer

STREETS = list(StreetScenes(2, length=24, density=3))
SCRIBBLED = [replace(s, codes=s.codes * (np.arange(len(s.xyz)) % 25 == 0)) for s in STREETS]
UNSEEN = list(StreetScenes(1, seed=1, length=24, density=3))
OPTIONS = Options(Classes.parse("flat=2+11,building=6,vegetation=5"), voxel_size=0.8)
NETWORK = Variant((16, 16), (1, 1), stem=8, stem_size=3)
RECIPE = Recipe(NETWORK, steps=4, crops=2, crop_width=20, learning_rate=0.02)


def fit(folder, device="cpu", *, steps=4, resume=False, data=STREETS, options=OPTIONS, **more):
    run = RunFolder(folder, resume=resume)
    more = {"recipe": RECIPE, "budget": Budget(steps=steps)} | more
    train(data, run, options, torch.device(device), **more)
    return load_file(run.model)


def log_of(folder):
    return json.loads((folder / "log.json").read_text())


def same(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


def test_a_model_learns_what_holds_on_another_street(tmp_path, device):
    fit(tmp_path, device, steps=80)
    scores = evaluate(load(tmp_path, device), UNSEEN).scores
    assert scores.iou["flat"] > 80
    assert scores.miou > 65


def test_the_seed_alone_decides_the_weights(tmp_path, device):
    state = torch.get_rng_state()
    first = fit(tmp_path / "a", device)
    assert torch.equal(state, torch.get_rng_state())
    assert same(first, fit(tmp_path / "b", device, recipe=replace(RECIPE, workers=3)))
    assert not same(first, fit(tmp_path / "c", device, options=replace(OPTIONS, seed=1)))


@pytest.mark.parametrize(("completed", "data"), [(0, STREETS), (3, STREETS), (4, SCRIBBLED)])
def test_an_interrupted_run_resumes_to_the_same_weights(
    tmp_path, monkeypatch, device, completed, data
):
    monkeypatch.setattr(scribbles, "_SURE", 0)
    expected = fit(tmp_path / "whole", device, steps=6, data=data)
    step, calls = Trainer.step, []

    def interrupted_once(*args):
        calls.append(None)
        if len(calls) == completed + 1:
            raise KeyboardInterrupt
        return step(*args)

    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Trainer, "step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "broken", device, steps=6, data=data)
    assert same(expected, fit(tmp_path / "broken", device, steps=6, data=data, resume=True))
    assert len(calls) == 6 + 1


def test_resuming_refuses_other_data_or_options(tmp_path):
    finished = fit(tmp_path)
    assert same(finished, fit(tmp_path, resume=True))
    for change, cause in [
        ({"data": STREETS[:1]}, "data"),
        ({"steps": 9}, "length"),
        ({"validation": UNSEEN}, "validation data"),
        ({"options": replace(OPTIONS, batch_size=3)}, "batch size"),
        ({"options": replace(OPTIONS, voxel_size=0.5)}, "voxel size"),
    ]:
        with pytest.raises(ValueError, match=rf"cannot resume .* with other .*{cause}"):
            fit(tmp_path, resume=True, **change)


def test_validation_keeps_the_best_model_not_the_last(tmp_path):
    # With two labels swapped, the score falls as the model learns.
    street = UNSEEN[0]
    swapped = [replace(street, codes=np.select([street.codes == 6, street.codes == 5], [2, 5], 6))]
    fit(tmp_path, steps=20, validation=swapped)
    log = [entry["validation"]["miou"] for entry in log_of(tmp_path) if "validation" in entry]
    assert len(log) == 10
    assert log[-1] < max(log) == pytest.approx(evaluate(load(tmp_path, "cpu"), swapped).scores.miou)
    last = load(tmp_path / "last.safetensors", "cpu")
    assert log[-1] == pytest.approx(evaluate(last, swapped).scores.miou)


@pytest.mark.parametrize("room", [0, 10**9])
def test_held_out_blocks_are_whole_squares_whose_labels_are_never_trained_on(tmp_path, room):
    scenes = list(StreetScenes(2, length=60, density=3))
    spec = ModelSpec(NETWORK, 0.2, (), OPTIONS.classes, "classification", density=12)
    with closing(storage.ArrayStore(tmp_path, room)) as store:
        data = TrainingData(scenes, spec, store)
        total, blocks = data.class_counts.sum(), data.hold_out()
    held = sum((block.labels >= 0).sum() for block in blocks)
    assert 0.05 <= held / total <= 0.12
    left = sum((data.square(i, np.zeros(3), 500).labels >= 0).sum() for i in (0, 1))
    assert left == total - held == data.class_counts.sum()
    for block in blocks:
        reach = np.abs(block.xyz[:, :2]).max(axis=1)
        assert reach[block.labels >= 0].max() < 2.5 < 5 < reach.max()


@pytest.mark.parametrize("room", [0, 10**9])
def test_a_teacher_fills_only_blank_points_with_what_it_is_sure_of(tmp_path, room):
    class ByFeature:
        device = "cpu"

        def probabilities(self, xyz, features):
            return torch.where(features[:, 1:] > 0, torch.tensor([0, 0.05, 0.95]), 1 / 3)

    rng, features = np.random.default_rng(0), (Feature("k", 0, 1),)
    xyz = rng.uniform(-40, 40, (60_000, 3)) * [1, 1, 0]
    xyz = xyz[xyz[:, 0].argsort()]
    codes, k = rng.choice([0, 1, 2, 6, 9], len(xyz), p=[0.5, 0.4, 0.02, 0.02, 0.06]), xyz[:, 1]
    spec = ModelSpec(NETWORK, 0.25, features, OPTIONS.classes, "classification", density=12)
    with closing(storage.ArrayStore(tmp_path, room)) as store:
        data = TrainingData([Scene("a", xyz, {"k": k}, codes)], spec, store)
        assert scribbles.is_scribbled(data)
        data.hold_out()
        expected = np.where((codes < 2) & (k > 0), 2, data.samples[0].labels)
        scribbles.fill_blanks(data, ByFeature())
        assert (data.samples[0].labels == expected).all()
        assert data.class_counts.tolist() == np.bincount(expected + 1)[1:].tolist()
        assert all(data.pick_of(2, rng)[1][1] > 0 for _ in range(20))

        whole_things = np.select([xyz[:, 0] < -36, xyz[:, 0] > 36], [2, 6])
        data = TrainingData([Scene("a", xyz, {"k": k}, whole_things)], spec, store)
        assert not scribbles.is_scribbled(data)


def test_without_validation_data_a_run_is_scored_on_held_out_blocks(tmp_path):
    fit(tmp_path, data=list(StreetScenes(8, length=60, density=2)), steps=2)
    assert [0 < entry["validation"]["miou"] < 100 for entry in log_of(tmp_path)] == [True] * 2
    (events,) = tmp_path.glob("*tfevents*")
    assert [events.read_bytes().count(tag) for tag in (b"train/loss", b"iou/flat")] == [2, 2]


def test_init_carries_the_body_and_the_head_rows_of_the_same_name(tmp_path):
    old = fit(tmp_path / "old")
    options = Options(Classes.parse("vegetation=5,car=64,pole=65,flat=2"), init=tmp_path / "old")
    new = fit(tmp_path / "new", steps=1, options=options, recipe=replace(RECIPE, learning_rate=0))
    for name in ("head.weight", "head.bias"):
        assert torch.equal(new[name][[0, 3]], old[name][[2, 0]])
    assert same({k: v for k, v in old.items() if v.ndim == 3}, new)
    assert load(tmp_path / "new").voxel_size == 0.8


def test_a_scene_of_a_few_points_trains(tmp_path):
    tiny = replace(STREETS[0], xyz=np.eye(3), attributes={}, codes=np.array([2, 6, 5]))
    assert all(weight.isfinite().all() for weight in fit(tmp_path, data=[tiny]).values())


def test_data_larger_than_memory_trains_to_the_same_weights(tmp_path, monkeypatch):
    options = replace(OPTIONS, features=["height", "intensity"])
    expected = fit(tmp_path / "a", options=options)
    monkeypatch.setattr(storage, "MEMORY_BYTES", 0)
    assert same(expected, fit(tmp_path / "b", options=options))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_memory_does_not_grow_with_the_data(tmp_path, monkeypatch):
    class Copies(Sequence):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            range(len(self))[index]
            return replace(STREETS[0], xyz=STREETS[0].xyz + index)

    options = replace(OPTIONS, features=[])
    fit(tmp_path / "warm", steps=1, options=options)
    monkeypatch.setattr(storage, "MEMORY_BYTES", 0)
    tracemalloc.start()
    try:
        fit(tmp_path / "run", steps=1, data=Copies(), options=options)
        assert tracemalloc.get_traced_memory()[1] < 40 * STREETS[0].xyz.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("version", [1, 2])
def test_init_adds_and_drops_features_without_changing_the_rest(version):
    old_spec, old = load_model(Path(__file__).parent / f"data/format_{version}.safetensors")
    first, dropped, *rest = old_spec.features
    spec = replace(old_spec, features=(Feature("smell", 0, 1), *rest, first))
    transfer(old_spec, old, spec, new := spec.build())

    generator = torch.Generator().manual_seed(0)
    places = 9 * torch.rand(500, 3, generator=generator, dtype=torch.float64)
    every = {*old_spec.features, *spec.features}
    values = {f: torch.randn(500, f.kind.channels, generator=generator) for f in every}
    values[dropped].zero_()

    def logits(network, features):
        return network.eval()(
            places, torch.cat([torch.ones(500, 1), *map(values.get, features)], 1)
        )

    expected = logits(old, old_spec.features)
    torch.testing.assert_close(logits(new, spec.features), expected, atol=1e-3, rtol=1e-3)


def test_init_takes_other_features(tmp_path):
    fit(tmp_path / "old", options=replace(OPTIONS, features=["height"]))
    fit(tmp_path / "new", options=Options(init=tmp_path / "old", features=["intensity"]))
    assert load(tmp_path / "new").features == ("intensity",)


@pytest.mark.parametrize(("up", "width"), [("z", 0.014), ("none", 0.0196)])
def test_the_crops_of_a_small_thing_are_as_many_voxels_wide_as_any(tmp_path, caplog, up, width):
    xyz = np.random.default_rng(0).random((5000, 3)) * [0.05, 0.05, 0]
    options = Options(conventions=Conventions(up=up))
    with caplog.at_level("INFO"):
        fit(tmp_path, steps=1, data=[Scene("a", xyz, {}, 2 + (xyz[:, 0] > 0.02))], options=options)
    assert load(tmp_path).voxel_size == 0.0007
    assert f"crops {width} m wide" in caplog.text
    assert len({view.angle for view in load_model(tmp_path)[0].views}) == (1 if up == "z" else 4)


@pytest.mark.parametrize(("height", "steps"), [(0, [30]), (12, range(14, 23))])
def test_fuller_crops_get_fewer_steps(tmp_path, height, steps):
    xyz = np.random.default_rng(0).random((400 + 300 * height, 3)) * [20, 20, height]
    data = [Scene("a", xyz, {}, 2 + (xyz[:, 0] > 10))]
    recipe, options = replace(RECIPE, steps=30, crops=6, crop_width=14), Options(voxel_size=1)
    fit(tmp_path, data=data, options=options, recipe=recipe, budget=None)
    assert log_of(tmp_path)[-1]["step"] in steps
