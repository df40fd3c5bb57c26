"""Engine files: what they keep, what happens when they are damaged or replaced, and that old ones still load."""

import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest

import propfan
from support import ROOT, assert_close, make_model, node, parse_model, random_array

DATA = ROOT / "tests/data"
WEIGHTS = np.arange(64 * 64, dtype=np.float32).reshape(64, 64) / 1000
PRODUCT = parse_model("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", {"w": WEIGHTS})


def sections(content):
    """The offset and size of the description, the weights and the disposable part."""
    return [struct.unpack_from("<QQ", content, 16 + 24 * index) for index in range(3)]


def test_another_process_runs_a_saved_engine_at_new_shapes(tmp_path, device):
    propfan.build(DATA / "tiny_bert.dynamo.onnx", device=device).save(tmp_path / "bert.engine")
    script = (
        "import numpy, propfan, sys\n"
        "engine = propfan.load('bert.engine', device=sys.argv[1], cache=False)\n"
        "numpy.savez('outputs.npz', **engine.run(dict(numpy.load(sys.argv[2]))))\n"
    )
    subprocess.run([sys.executable, "-c", script, device, DATA / "tiny_bert.3x17.inputs.npz"], cwd=tmp_path, check=True)
    assert_close(dict(np.load(tmp_path / "outputs.npz")), dict(np.load(DATA / "tiny_bert.3x17.outputs.npz")))


def test_loading_and_saving_changes_nothing():
    engine = propfan.build(DATA / "tiny_bert.dynamo.onnx", device="none", precision="fp16", max_batch_size=4)
    loaded = propfan.load(engine.to_bytes(), device="none")
    assert loaded.to_bytes() == engine.to_bytes()
    assert (loaded.inputs, loaded.outputs, loaded.layers) == (engine.inputs, engine.outputs, engine.layers)
    assert loaded.precision == "fp16"


def test_a_portable_engine_runs_only_once_it_is_loaded_on_a_device(device, monkeypatch):
    engine = propfan.build(PRODUCT, device="none")
    x = random_array(2, 64)
    with pytest.raises(propfan.Error, match="device 'none' cannot run"):
        engine.run({"x": x})
    monkeypatch.setenv("PROPFAN_DEVICE", device)
    loaded = propfan.load(engine.to_bytes())
    assert loaded.device.startswith(device)
    assert_close(loaded.run({"x": x})["y"], x @ WEIGHTS)


def test_weights_are_stored_once_and_aligned():
    model = parse_model(
        """g (bool c, float[N, 64] x) => (float[N, 64] y) {
            y = If(c) <then_branch = t () => (float[N, 64] a) { a = MatMul(x, w) },
                       else_branch = e () => (float[N, 64] b) { p = MatMul(x, w)  b = Relu(p) }>
        }""",
        {"w": WEIGHTS},
    )
    content = propfan.build(model, device="none").to_bytes()
    offset, size = sections(content)[1]
    assert offset % 256 == 0
    assert content[offset : offset + size] == WEIGHTS.tobytes()


def test_names_and_strings_keep_every_byte():
    name = "größe:0 \n="
    words = np.array(["", "ü", "a\0b"], dtype=object)
    model = make_model([node("Gather", ["words", name], ["y"])], {name: (np.int64, [3])}, ["y"], {"words": words})
    engine = propfan.load(propfan.build(model, device="none").to_bytes(), device="reference")
    assert list(engine.run({name: np.array([2, 1, 0])})["y"]) == ["a\0b", "ü", ""]


@pytest.mark.parametrize("how", ["renamed over", "copied over", "emptied", "saved over"])
def test_a_loaded_engine_survives_its_file_being_replaced(tmp_path, device, how):
    path, other = tmp_path / "a.engine", tmp_path / "b.engine"
    propfan.build(PRODUCT, device="none").save(path)
    other.write_bytes(bytes(path.stat().st_size))
    engine = propfan.load(path, device=device)
    {
        "renamed over": lambda: other.rename(path),
        "copied over": lambda: shutil.copyfile(other, path),
        "emptied": lambda: path.write_bytes(b""),
        "saved over": lambda: engine.save(path),
    }[how]()
    x = random_array(5, 64)
    assert_close(engine.run({"x": x})["y"], x @ WEIGHTS)
    assert_close(propfan.load(engine.to_bytes(), device=device).run({"x": x})["y"], x @ WEIGHTS)


def test_a_built_engine_survives_its_model_being_emptied(tmp_path, device):
    path = tmp_path / "model.onnx"
    path.write_bytes(PRODUCT.SerializeToString())
    engine = propfan.build(path, device=device)
    path.write_bytes(b"")
    x = random_array(5, 64)
    assert_close(propfan.load(engine.to_bytes(), device=device).run({"x": x})["y"], x @ WEIGHTS)


def test_every_cut_and_every_changed_byte_of_the_durable_part_is_noticed():
    content = propfan.build(PRODUCT, device="none").to_bytes()
    (_, description_size), (weights, weights_size), _ = sections(content)
    places = [*range(96 + description_size), *range(weights, weights + weights_size, 997)]
    for place in places:
        changed = bytearray(content)
        changed[place] ^= 0x10
        for damaged in (bytes(changed), content[:place]):
            with pytest.raises(propfan.Error) as caught:
                propfan.load(damaged, device="none")
            assert caught.value.code == "invalid_engine"


def test_messages_say_what_is_wrong_with_a_file(tmp_path):
    content = propfan.build(PRODUCT, device="none").to_bytes()
    weights = sections(content)[1][0]
    path = tmp_path / "x.engine"
    for damaged, message in [
        (content[:5000], f"is damaged: it ends after 5000 of {len(content)} bytes"),
        (content[:weights] + b"?" + content[weights + 1 :], "is damaged: its weights do not match their checksum"),
        (content[:8] + struct.pack("<Q", 2) + content[16:], "has format version 2, .* upgrade Propfan"),
        (PRODUCT.SerializeToString(), "is not a Propfan engine"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(propfan.Error, match=f"x.engine' {message}"):
            propfan.load(path)
    with pytest.raises(propfan.Error, match="is an engine and not an ONNX model"):
        propfan.build(content)


def test_a_failed_save_leaves_nothing(tmp_path):
    with pytest.raises(propfan.Error, match="cannot write") as caught:
        propfan.build(PRODUCT, device="none").save(tmp_path / "missing" / "x.engine")
    assert caught.value.code == "io"
    assert not list(tmp_path.iterdir())


def test_an_engine_of_format_version_1_still_runs(device):
    """The file is never made again: if this fails, a change has broken the engines that users have stored."""
    engine = propfan.load(DATA / "format_1.engine", device=device)
    outputs = engine.run(dict(np.load(DATA / "format_1.inputs.npz")))
    draws = outputs.pop("random")
    assert draws.shape == (2, 3, 8) and len(np.unique(draws)) > 40 and draws.min() >= 0 and draws.max() < 1
    assert_close(outputs, dict(np.load(DATA / "format_1.outputs.npz")))


def test_every_function_and_type_of_format_version_1_still_runs(device):
    def scale(arrays, attributes):
        return [arrays[0] * np.float32(attributes["by"]) + attributes["plus"]]

    propfan.register_operator("stored", "Scale", shapes=lambda types, _: types, cpu=scale)
    engine = propfan.load(DATA / "format_1_functions.engine", device=device)
    assert [ranges["x"][2] for ranges in engine.info.profiles] == [(1, 4), (8, 4)]
    outputs = engine.run(dict(np.load(DATA / "format_1_functions.inputs.npz")))
    assert_close(outputs, dict(np.load(DATA / "format_1_functions.outputs.npz")))
