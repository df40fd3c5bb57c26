"""An engine keeps some weights in packed form only. Whatever needs them later must find them whole."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import propfan
from support import assert_close, decoders, make_model, node, oracle, random_array, relative_error


def layers(*extra_nodes, outputs=("y",)):
    """With sizes that fill neither panels nor vectors."""
    constants = {"filters": random_array(70, 67, 2, 2), "matrix": random_array(70, 301)}
    constants |= {"batched": random_array(3, 301, 37), "start": np.array([0]), "end": np.array([4])}
    nodes = [
        node("Slice", "x start end", "few"),
        node("Conv", "few filters", "pixels"),
        node("Transpose", "pixels", "rows", perm=[0, 2, 3, 1]),
        node("MatMul", "rows matrix", "wide"),
        node("Relu", "wide", "active"),
        node("MatMul", "active batched", "y"),
        *extra_nodes,
    ]
    return make_model(nodes, {"x": (np.float32, ["n", 67, 4, 5])}, list(outputs), constants)


def build_and_load(model):
    built = propfan.build(model, device="cpu", dims={"n": (6, 8, 10)})
    return built, propfan.load(built.to_bytes(), device="cpu")


def assert_same(engine, other, batch=8):
    inputs = {"x": random_array(batch, 67, 4, 5)}
    expected = other.run(inputs)
    for name, actual in engine.run(inputs).items():
        assert_close(actual, expected[name], rtol=1e-3, atol=1e-4 * np.abs(expected[name]).max())


def test_it_saves_the_same_file():
    built, loaded = build_and_load(layers())
    assert_same(loaded, built)
    assert loaded.to_bytes() == built.to_bytes()
    assert_same(loaded, built)


def test_a_built_engine_saves_the_models_weights_and_leaves_the_callers_bytes():
    model, inputs = layers(), {"x": random_array(8, 67, 4, 5)}
    content = bytearray(model.SerializeToString())
    saved = propfan.build(content, device="cpu", dims={"n": 8}, cache=False).to_bytes()
    assert content == model.SerializeToString()
    assert relative_error(propfan.load(saved, device="reference").run(inputs)["y"], oracle(model, inputs)["y"]) < 1e-5


def test_its_clone_has_the_weights():
    built, loaded = build_and_load(layers())
    assert_same(loaded.clone("reference"), built)


def test_a_second_program_has_the_weights():
    """With fewer than four rows, the slice no longer has the size that the first program assumes."""
    built, loaded = build_and_load(layers())
    assert_same(loaded, built, batch=2)


@pytest.mark.parametrize("source", ["matrix", "filters"])
def test_weights_that_another_node_reads_stay(source):
    reader = [node("Shape", "x", "size", end=1), node("Gather", f"{source} size", "z")]
    built, loaded = build_and_load(layers(*reader, outputs=("y", "z")))
    assert_same(loaded, built)


def test_weights_that_equal_an_attribute_stay():
    weights, x = random_array(256, 256), random_array(2, 256)
    propfan.register_operator("test", "Times", shapes=lambda xs, _: xs, cpu=lambda xs, given: [xs[0] @ given["w"]])
    nodes = [
        node("MatMul", "x w", "p"),
        node("Times", "p", "y", domain="test", w=onnx.numpy_helper.from_array(weights)),
    ]
    _, loaded = build_and_load(
        make_model(nodes, {"x": (np.float32, ["n", 256])}, {"y": x}, {"w": weights}, {"": 21, "test": 1})
    )
    assert relative_error(loaded.run({"x": x})["y"], x @ weights @ weights) < 1e-5


def deep_model(count, width):
    constants = {f"w{i}": random_array(width, width) + i for i in range(count)}
    nodes = []
    for i in range(count):
        nodes += [node("MatMul", f"x{i} w{i}", f"p{i}"), node("Tanh", f"p{i}", f"x{i + 1}")]
    return make_model(nodes, {"x0": (np.float32, ["n", width])}, [f"x{count}"], constants)


def test_a_built_engine_holds_the_weights_once(tmp_path):
    count, width = 24, 1024
    onnx.save(deep_model(count, width), tmp_path / "model.onnx")
    script = """
import re, sys, propfan
def held(): return int(re.findall(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[0]) * 1024
before = held()
engine = propfan.build(sys.argv[1], device="cpu", cache=False)
print(held() - before)
"""
    grown = int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.onnx"]))
    assert grown < 1.4 * count * width * width * 4


def test_loading_never_holds_the_weights_twice(tmp_path):
    count, width = 24, 1024
    propfan.build(deep_model(count, width), device="none", cache=False).save(tmp_path / "engine")
    script = """
import re, sys, propfan
def peak(): return int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]) * 1024
before = peak()
engine = propfan.load(sys.argv[1], device="cpu")
print(peak() - before)
"""
    grown = int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "engine"]))
    assert grown < 1.4 * count * width * width * 4


def test_a_decoder_holds_the_weights_once_for_all_its_programs(tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "TOKENS", 200_000)
    onnx.save(model := decoders.group_query(), tmp_path / "model.onnx")
    script = """
import re, sys, numpy as np, propfan
def held(): return int(re.findall(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[0]) * 1024
before = held()
engine = propfan.build(sys.argv[1], device="cpu", cache=False)
context = engine.make_context()
context.carry_cache()
for new, total in [(1, 1), (1, 2), (2, 4)]:
    logits = context.run({"input_ids": [[7] * new], "attention_mask": [[1] * total]})["logits"]
print(held() - before)
engine.save(sys.argv[2])
"""
    grown = int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.onnx", tmp_path / "engine"]))
    assert grown < 1.3 * model.ByteSize()
    empty = np.zeros((1, decoders.GROUPS, 0, decoders.HEAD), np.float32)
    inputs = next(decoders.conversation([3])) | {f"past_key_values.{name}": empty for name in decoders.CACHES}
    logits = propfan.load(tmp_path / "engine", device="cpu").run(inputs)["logits"]
    assert relative_error(logits, oracle(model, inputs)["logits"]) < 1e-5
