import json
from html.parser import HTMLParser

import laspy
import numpy as np
import pytest

from sparseconv.io import PointCloud, read, write
from sparseconv.io.fields import class_names
from sparseconv.segmentation import load

HOSTILE = "<img src onerror&amp;<script>alert(1)<"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)

    def count(self, name):
        return sum(tag == name for tag, _ in self.tags)


@pytest.fixture
def survey(tmp_path):
    """Three labelled files with more and more errors, and their truth in another order."""
    rng, pairs = np.random.default_rng(0), {}
    for name, errors in {"good": 0.0, "sub/bad": 0.6, "fair": 0.2}.items():
        xyz, truth = rng.uniform(0, 500, (500, 3)).round(2), rng.choice([0, 2, 3, 4, 6], 500)
        labels = np.where(rng.random(500) < errors, rng.choice([1, 2, 3, 6], 500), truth)
        for path, rows, codes in (
            (tmp_path / f"labelled/{name}.ply", np.arange(500), labels),
            (tmp_path / f"truth/{name}.npz", rng.permutation(500), truth),
        ):
            path.parent.mkdir(exist_ok=True, parents=True)
            fields = {"classification": codes[rows], "checked": truth[rows]}
            write(path, PointCloud(xyz[rows], fields))
        pairs[name] = truth, labels
    return pairs


def test_labelled_files_are_scored_without_a_model(tmp_path, cli, survey):
    groups = {"ground": [2], "plants": [3, 4], "roof": [6]}
    flags = ["--classes", "ground=2,plants=3+4,roof=6", "--json", tmp_path / "a.json"]
    out = cli("evaluate", tmp_path / "labelled", "--truth", tmp_path / "truth", *flags).out
    report = json.loads((tmp_path / "a.json").read_text())

    truth, labels = np.concatenate(list(survey.values()), axis=1)
    truth, labels = truth[truth > 0], labels[truth > 0]
    for row, (name, codes) in enumerate(groups.items()):
        true, found = np.isin(truth, codes), np.isin(labels, codes)
        assert report["precision"][name] == pytest.approx(100 * true[found].mean())
        assert report["recall"][name] == pytest.approx(100 * found[true].mean())
        assert report["iou"][name] == pytest.approx(100 * (true & found)[true | found].mean())
        counts = [np.isin(labels[true], other).sum() for other in [*groups.values(), [1]]]
        assert report["confusion"]["counts"][row] == counts
        assert " ".join(map(str, [name, *counts])) in " ".join(out.split())
    assert [entry["file"][-8:-4] for entry in report["files"]][1:] == ["fair", "good"]
    assert out.index("bad.ply") < out.index("fair.ply") < out.index("good.ply")

    cli("evaluate", tmp_path / "labelled", "--truth-field", "checked", *flags)
    assert json.loads((tmp_path / "a.json").read_text()) == report


def test_files_without_a_partner_are_named(tmp_path, cli, refusal, survey, trained):
    labelled, truth = tmp_path / "labelled", tmp_path / "truth"
    (truth / "good.npz").rename(truth / "other.npz")
    output = cli("evaluate", labelled, "--truth", truth)
    assert "ground=2,low_vegetation=3,medium_vegetation=4,building=6" in output.out
    assert "good.ply: not scored" in output.err
    assert "other.npz: not scored" in output.err
    assert "--truth" in refusal("evaluate", labelled)
    assert "with itself" in refusal("evaluate", labelled, "--truth", labelled)
    assert "is a model" in refusal("evaluate", trained.run, "--truth", truth)
    assert "not have the" in refusal(
        "evaluate", labelled / "good.ply", "--truth", truth / "fair.npz"
    )


def test_a_model_and_its_output_score_alike(tmp_path, cli, refusal, trained):
    cli("segment", trained.run, trained.data, "--out", tmp_path / "out")
    cli("evaluate", trained.run, trained.data, "--json", tmp_path / "a.json")
    cli("evaluate", tmp_path / "out", "--truth", trained.data, "--json", tmp_path / "b.json")
    model, files = (json.loads((tmp_path / f"{name}.json").read_text()) for name in "ab")
    assert model["confusion"] == files["confusion"]
    assert "predictions" in refusal("evaluate", trained.data, "--truth", tmp_path / "out")


def test_pages_stand_alone_and_keep_names_as_text(tmp_path, cli, refusal, write_street):
    scan, page = write_street(tmp_path / "<b>&lt;.laz"), tmp_path / "run/a.html"
    flags = ["--classes", f"{HOSTILE}=2+11,建物=6", "--epochs", 2, "--voxel-size", 1.5]
    cli("train", scan, "--out", tmp_path / "run", *flags, "--html", page)
    of_training = Page(page)
    cli("evaluate", tmp_path / "run", scan, "--html", page)
    for parsed in (of_training, Page(page)):
        assert {HOSTILE, "建物"} <= set(parsed.text)
        assert (parsed.count("table"), parsed.count("svg")) == (3, 2)
        assert not parsed.count("script") + parsed.count("b") + parsed.count("link")
        sources = [attributes["src"] for tag, attributes in parsed.tags if tag == "img"]
        assert len(sources) >= 3
        assert all(source.startswith("data:image/") for source in sources)
    assert str(scan) in parsed.text

    page.write_text("<!doctype html><p>My own notes")
    assert "--overwrite" in refusal("evaluate", tmp_path / "run", scan, "--html", page)
    assert "--overwrite" in refusal("train", scan, "--out", tmp_path / "new", "--html", page)
    own = ["--out", tmp_path / "new", "--html", tmp_path / "new/model.safetensors"]
    assert "run's own" in refusal("train", scan, *own)


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".pcd", ".npy", ".npz"])
def test_class_names_travel_with_the_labels(tmp_path, cli, trained, suffix):
    source = read(trained.data / "a.laz")
    write(tmp_path / f"a{suffix}", source)
    cli("segment", trained.run, tmp_path / f"a{suffix}", "--out", tmp_path / "once")
    cli("segment", trained.run, tmp_path / "once", "--out", tmp_path / "twice")
    once, twice = (read(tmp_path / name / f"a{suffix}") for name in ("once", "twice"))
    assert once._source.metadata() == twice._source.metadata()
    write(tmp_path / "converted.xyz", twice)
    for cloud in (twice, read(tmp_path / "converted.xyz")):
        assert class_names(cloud, "classification") == dict(load(trained.run).classes)
    assert "sol " in cli("view", tmp_path / f"once/a{suffix}", "--png", tmp_path / "a.png").out
    if suffix == ".laz":
        (table,) = laspy.read(tmp_path / "twice/a.laz").vlrs.get("ClassificationLookupVlr")
        assert table[11] == "sol"
        assert (
            b"\x06" + "bâtiment".encode().ljust(15, b"\0")
            in (tmp_path / "twice/a.laz").read_bytes()
        )
