"""The cache of whole engines, on disk and in the caller's own mapping."""

import os
import stat
import tempfile

import numpy as np
import onnx
import pytest

import propfan
from support import parse_model, random_array

HIT = "the cache has this engine"
X = np.ones((1, 64), np.float32)


def product(corner=1):
    weights = np.ones((64, 64), np.float32)
    weights[0, 0] = corner
    return parse_model("g (float[n, 64] x) => (y) { y = MatMul(x, w) }", constants={"w": weights})


@pytest.fixture
def build(messages, tmp_path):
    """Gives whether the build was a hit, and the first element of the result."""

    def build(model, **options):
        messages.clear()
        engine = propfan.build(model, **{"device": "cpu", "cache_dir": tmp_path / "engines"} | options)
        return HIT in messages, engine.run({"x": X})["y"][0, 0]

    return build


def test_a_changed_weight_is_a_miss(build):
    results = [build(product(corner)) for corner in (1, 1, 2, 2, 1)]
    assert results == [(False, 64), (True, 64), (False, 65), (True, 65), (True, 64)]
    assert build(product(), cache=False) == (False, 64)


def test_changed_or_missing_external_data_is_a_miss(build, tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / 'the "data" 1'
    onnx.save(product(), path, save_as_external_data=True, location=data.name)
    assert [build(path), build(path)] == [(False, 64), (True, 64)]
    data.write_bytes(np.float32(3).tobytes() + data.read_bytes()[4:])
    assert [build(path), build(path)] == [(False, 66), (True, 66)]
    data.unlink()
    with pytest.raises(propfan.Error, match="is missing"):
        build(path)


def test_every_option_of_the_build_is_a_miss(build):
    variants = [
        {},
        {"precision": "fp16"},
        {"shapes": {"x": (2, 64)}},
        {"dims": {"n": 2}},
        {"dims": {"n": 3}},
        {"max_batch_size": 2},
        {"samples": [{"x": np.empty((2, 64))}]},
        {"profiles": [{"dims": {"n": 2}}]},
        {"io": {"y": "float16"}},
        {"io": {"y": "float16,scale:1.0000001"}},
        {"workspace_bytes": 0},
    ]
    for expected in (False, True):
        assert [build(product(), **options)[0] for options in variants] == [expected] * len(variants)


def test_only_a_model_that_uses_a_custom_operator_is_never_cached(build):
    model = parse_model("g (float[n, 64] x) => (y) { y = cached.Scale(x) }", opset={"": 21, "cached": 1})
    assert [build(product()), build(product())] == [(False, 64), (True, 64)]
    propfan.register_operator("cached", "Scale", shapes=lambda types, _: types, cpu=lambda arrays, _: [arrays[0] * 3])
    assert [build(model), build(model)] == [(False, 3), (False, 3)]
    assert [build(product()), build(product())] == [(False, 64), (True, 64)]


def test_a_hit_repeats_the_notices(build, messages):
    for _ in range(2):
        build(product(), precision="int8", calibration={"y": (-1, 1)})
        assert any("stay in floating point" in message for message in messages)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-99], lambda data: data[:-99] + b"?" * 99])
def test_a_damaged_entry_is_a_miss(build, tmp_path, damage):
    entries = {}
    for options in ({}, {"cache": entries}):
        build(product(), **options)
        for file in (tmp_path / "engines").glob("*.built"):
            file.write_bytes(damage(file.read_bytes()))
        entries.update({key: damage(value) for key, value in entries.items()})
        assert [build(product(), **options) for _ in range(2)] == [(False, 64), (True, 64)]


def test_a_mapping_takes_the_place_of_the_folder(build, tmp_path):
    entries = {}
    assert [build(product(), cache=entries) for _ in range(2)] == [(False, 64), (True, 64)]
    assert entries and not (tmp_path / "engines").exists()


def test_a_mapping_that_fails_costs_only_a_warning(build, messages):
    class Full(dict):
        def __setitem__(self, key, value):
            raise OSError("no room")

    assert build(product(), cache=Full()) == (False, 64)
    assert any("cannot write to the cache" in message and "no room" in message for message in messages)


def test_pruning_takes_engines_before_tuning(cli, cache_dir, tmp_path):
    onnx.save(product(), tmp_path / "model.onnx")
    cli("inspect", "model.onnx")
    assert sorted(file.suffix for file in cache_dir.iterdir()) == [".built", ".entry"]
    cli("cache", "prune", "8K")
    assert [file.suffix for file in cache_dir.iterdir()] == [".entry"]


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


def test_only_its_user_can_read_the_cache(build, tmp_path, open_umask):
    folder = tmp_path / "new/engines"
    build(product(), cache_dir=folder)
    assert modes(folder, folder.parent) == {0o700} and modes(*folder.iterdir()) == {0o600}
    [entry] = folder.glob("*.built")
    entry.write_bytes(b"damaged")
    entry.chmod(0o666)
    build(product(), cache_dir=folder)
    assert modes(entry) == {0o600}


def test_the_default_folder_is_closed_and_a_named_one_keeps_its_mode(build, tmp_path, monkeypatch, open_umask):
    monkeypatch.delenv("PROPFAN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    onnx.save(product(), tmp_path / "model.onnx")
    for name, given, mode in [("propfan", "", 0o700), ("named", tmp_path / "named", 0o755)]:
        (tmp_path / name).mkdir(0o755)
        build(tmp_path / "model.onnx", cache_dir=given)
        assert modes(tmp_path / name) == {mode} and modes(*(tmp_path / name).iterdir()) == {0o600}


@pytest.mark.parametrize("form", ["file", "bytes", "proto", "pipe", "unnamed file"])
def test_only_the_weights_of_a_file_reach_the_disk_unasked(form, cache_dir, tmp_path, device):
    weights = random_array(16, 16)
    model = parse_model("g (float[n, 16] x) => (y) { y = MatMul(x, w) }", constants={"w": weights})
    data = model.SerializeToString()
    (tmp_path / "model.onnx").write_bytes(data)
    reader, writer = os.pipe()
    with open(reader, "rb"), tempfile.TemporaryFile(buffering=0) as unnamed:
        with open(writer, "wb") as pipe:
            pipe.write(data)
        unnamed.write(data)
        sources = {"file": tmp_path / "model.onnx", "bytes": data, "proto": model}
        sources |= {"pipe": f"/dev/fd/{reader}", "unnamed file": f"/dev/fd/{unnamed.fileno()}"}
        propfan.build(sources[form], device=device)
    stored = b"".join(file.read_bytes() for file in cache_dir.glob("*"))
    assert any(array.tobytes() in stored for array in (weights, weights.T)) == (form == "file")
