"""A program file is untrusted, in Python and in the runner."""

import json
import re
import zlib

import pytest
import safetensors.torch
import torch

import sparseconv as sc

from deploy import cases

SEGMENTER, DETECTOR = (cases.DATA / f"format_1_{n}.safetensors" for n in ("segmenter", "detector"))


def edited(edit, source=SEGMENTER, seals=True):
    """``edit(program, tensors, metadata)``. If it ``seals``, the checksum is made right again."""
    with safetensors.safe_open(source, "pt") as file:
        metadata = file.metadata()
    tensors, text = safetensors.torch.load(source.read_bytes()), metadata.pop("program")
    edit(program := json.loads(text), tensors, metadata)
    metadata.setdefault("program", json.dumps(program) if seals else text)
    if seals:
        parts = [tensors[name].numpy().tobytes() for name in sorted(tensors)]
        metadata["checksum"] = f"{zlib.crc32(b''.join([metadata['program'].encode(), *parts])):08x}"
    return safetensors.torch.save(tensors, metadata)


def changed(operation, source=SEGMENTER, **fields):
    """With other fields in the first value of an operation, or in the input or the first output."""

    def edit(program, *_):
        named = {"input": program["input"], "output": program["outputs"][0], "program": program}
        values = (value for value in program["values"] if value["operation"] == operation)
        target = named.get(operation) or next(values)
        for key, value in fields.items():
            target[key.rstrip("_")] = value(target[key]) if callable(value) else value

    return edited(edit, source)


def with_tensor(change, seals=True):
    def edit(_, tensors, __):
        name = "layers.6.weight"
        tensors[name] = change(tensors[name]).contiguous()

    return edited(edit, seals=seals)


def with_metadata(**entries):
    return edited(lambda _, __, metadata: metadata.update(entries))


def header(text):
    return len(text).to_bytes(8, "little") + text.encode()


def at(place, value):
    return lambda items: [*items[:place], value, *items[place + 1 :]]


WHOLE, HUGE = SEGMENTER.read_bytes(), {"dtype": "F32", "shape": [2**40] * 2, "data_offsets": [0, 0]}
BAD = {
    "empty": (b"", "truncated"),
    "cut in the header": (WHOLE[:500], "truncated"),
    "cut in the weights": (WHOLE[:-1], "truncated"),
    "bytes at the end": (WHOLE + b"\0", "goes on after|no safetensors file"),
    "a huge header": (b"\xff" * 8 + WHOLE[8:], "truncated"),
    "a huge tensor": (header(json.dumps({"a": HUGE})), "larger than the file|overflow"),
    "a changed byte": (WHOLE[:-1] + bytes([WHOLE[-1] ^ 1]), "damaged"),
    "a changed weight": (with_tensor(lambda w: -w, seals=False), "damaged"),
    "a state dict": (safetensors.torch.save({"a": torch.ones(1)}), "not a program"),
    "a newer version": (with_metadata(format_version="2"), 'version is "2".*newer sparseconv'),
    "no JSON": (with_metadata(program="{"), "JSON is malformed"),
    "deep JSON": (with_metadata(program="[" * 10**5 + "]" * 10**5), "too deeply|malformed"),
    "a transposed weight": (with_tensor(lambda w: w.T), r"of the shape \[5, 4\], got"),
    "a weight of integers": (with_tensor(lambda w: w.int()), 'must be "F32"'),
    "a missing weight": (edited(lambda _, t, __: t.popitem()), "has no tensor"),
    "a spare weight": (edited(lambda _, t, __: t.update(b=torch.ones(1))), "no weight names"),
    "a later input": (changed("convolve", inputs=at(1, 999)), "inputs must be from -1 to"),
    "a negative input": (changed("convolve", inputs=at(1, -2)), "inputs must be from -1 to"),
    "no features": (changed("convolve", inputs=at(1, -1)), "input 1 must be features"),
    "a grid as a map": (changed("convolve", inputs=at(0, 0)), "input 0 must be a map"),
    "too few inputs": (changed("convolve", inputs=[2]), "length of inputs must be 9"),
    "other channels": (changed("convolve", channels=8), "must have 864 elements, got 432"),
    "absurd channels": (changed("input", channels=2**31), "channels must be from 1 to 65536"),
    "channels past int64": (changed("input", channels=2**70), "channels must be an integer"),
    "odd groups": (changed("convolve", groups=3), "groups must divide"),
    "other sites": (changed("pool", inputs=at(1, 18)), "not on the sites"),
    "a false mirror": (changed("map", offsets=at(0, 7)), "not symmetric"),
    "a ragged kernel": (changed("map", offsets=[0] * 4), "a number for each axis"),
    "an absurd kernel": (changed("map", offsets=[0] * 99_999), "length of offsets"),
    "a stride of zero": (changed("cells", stride=[0, 1, 1]), "stride must be from 1"),
    "samples on any grid": (changed("pool_samples", inputs=at(0, 0)), "operation origins"),
    "an absurd dense result": (changed("dense", DETECTOR, shape=[2**30] * 3), "more than"),
    "a division by zero": (changed("reach", DETECTOR, resizes=at(6, 0)), "positive numbers"),
    "an unknown operation": (changed("cat", operation_="exec\x1b"), r'no operation "exec\?"'),
    "an unknown field": (changed("cat", axis=0), 'unknown field "axis"'),
    "an output out of range": (changed("output", value=999), "value must be from 2"),
    "an output of a map": (changed("output", value=2), "must be features"),
    "an output's shape": (changed("output", shape=[6]), r"5 channels cannot have the shape \[6\]"),
}


@pytest.mark.parametrize("name", BAD)
def test_python_refuses(name, path):
    path.write_bytes(BAD[name][0])
    with pytest.raises(ValueError, match=f"^load_program: cannot load {path}: .*({BAD[name][1]})"):
        sc.load_program(path)


@pytest.mark.parametrize("name", BAD)
def test_the_runner_refuses(name, path, tmp_path):
    path.write_bytes(BAD[name][0])
    done = cases.run(path, cases.write_cloud(tmp_path / "in", cases.example()), tmp_path / "out")
    assert done.returncode == 1
    assert re.match(f"^sparseconv-run: cannot load {path}: .*({BAD[name][1]})", done.stderr)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("returns", [{"output": 2}, {"output": -1}, {"call": []}, [], {"dict": 1}])
def test_python_checks_how_the_outputs_are_arranged(returns, path):
    path.write_bytes(changed("program", returns=returns))
    with pytest.raises(ValueError, match="no arrangement of its outputs"):
        sc.load_program(path)


def test_an_edit_that_changes_nothing_leaves_a_good_file(path):
    path.write_bytes(changed("cat"))
    assert sc.load_program(path)(cases.example())["labels"].features.shape == (150, 5)


def test_a_missing_file(path):
    with pytest.raises(FileNotFoundError):
        sc.load_program(path)


def test_a_program_outlives_its_file(path):
    path.write_bytes(WHOLE)
    loaded, x = sc.load_program(path), cases.example()
    path.write_bytes(b"")
    cases.assert_same(*(cases.outputs_of(each(x)) for each in (loaded, sc.load_program(SEGMENTER))))


def test_a_refused_model_leaves_the_old_file(path):
    path.write_bytes(WHOLE)
    model = cases.Lambda(lambda x: x.dense([1024] * 3))
    with pytest.raises(ValueError, match=r"past a limit of the file: .*more than 268435456"):
        sc.save_program(model, cases.example(), path)
    assert path.read_bytes() == WHOLE
