"""An engine keeps some weights in packed form only. Whatever needs them later must find them whole."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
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


def test_weights_that_equal_a_default_stay():
    weights, x = random_array(256, 256), random_array(2, 256)
    nodes = [node("MatMul", "x w", "p"), node("MatMul", "p given", "y")]
    inputs = {"x": x, "given": weights}
    model = make_model(nodes, inputs, ["y"], {"w": weights, "given": weights})
    built = propfan.build(model, device="none", shapes={"given": (256, 256)})
    loaded = propfan.load(built.to_bytes(), device="cpu")
    assert [port.has_default for port in loaded.inputs] == [False, True]
    assert relative_error(loaded.run({"x": x})["y"], x @ weights @ weights) < 1e-5


def test_saving_and_compiling_side_by_side():
    built, _ = build_and_load(layers())
    saved, inputs = built.to_bytes(), {"x": random_array(2, 67, 4, 5)}
    expected = built.run(inputs)["y"]
    for _ in range(10):
        engine = propfan.load(saved, device="cpu")
        with ThreadPoolExecutor(3) as pool:
            copies = [pool.submit(engine.to_bytes) for _ in range(2)]
            results = [pool.submit(engine.run, inputs).result()]
        results += [propfan.load(copy.result(), device="cpu").run(inputs) for copy in copies]
        for result in results:
            assert relative_error(result["y"], expected) < 1e-5


def deep_model(count, width):
    constants = {f"w{i}": random_array(width, width) + i for i in range(count)}
    nodes = []
    for i in range(count):
        nodes += [node("MatMul", f"x{i} w{i}", f"p{i}"), node("Tanh", f"p{i}", f"x{i + 1}")]
    return make_model(nodes, {"x0": (np.float32, ["n", width])}, [f"x{count}"], constants)


def growth(field, code, *arguments):
    """How much that field of the status of a new process grows, when it runs the code."""
    script = f"""
import re, sys, propfan
def held(): return int(re.findall(r"{field}:\\s*(\\d+)", open("/proc/self/status").read())[0]) * 1024
before = held()
{code}
print(held() - before)
"""
    return int(subprocess.check_output([sys.executable, "-c", script, *arguments]))


def in_both_branches(model, rows=(np.float32, ["n", 1024])):
    def branch(name):
        result = onnx.helper.make_empty_tensor_value_info(model.graph.output[0].name)
        return onnx.helper.make_graph(model.graph.node, name, [], [result])

    choice = node("If", "first", "y", then_branch=branch("then"), else_branch=branch("else"))
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return make_model([choice], {"x0": rows, "first": np.array(True)}, {"y": rows}, constants)


BUILD = 'engine = propfan.build(sys.argv[1], device="cpu", cache=False{})\n'
THREE_PROFILES = ', profiles=[{"dims": {"n": rows}} for rows in (1, 8, 200)]'
HISTORIES = {
    "built": BUILD.format(""),
    "saved": BUILD.format("") + 'engine.save(sys.argv[1] + ".engine")',
    "cloned": BUILD.format("") + 'engine.clone("reference")',
    "three profiles": BUILD.format(THREE_PROFILES),
    "two branches": BUILD.format(""),
}


@pytest.mark.parametrize("history", HISTORIES)
def test_an_engine_holds_the_weights_once(history, tmp_path):
    count, width = 24, 1024
    model = deep_model(count, width)
    onnx.save(in_both_branches(model) if history == "two branches" else model, tmp_path / "model.onnx")
    assert growth("RssAnon", HISTORIES[history], tmp_path / "model.onnx") < 1.4 * count * width * width * 4


def test_loading_three_profiles_never_holds_the_weights_twice(tmp_path):
    count, width = 24, 1024
    profiles = [{"dims": {"n": rows}} for rows in (1, 8, 200)]
    propfan.build(deep_model(count, width), device="none", profiles=profiles, cache=False).save(tmp_path / "engine")
    grown = growth("VmHWM", 'engine = propfan.load(sys.argv[1], device="cpu")', tmp_path / "engine")
    assert grown < 1.4 * count * width * width * 4


def deep_convolutions(operator, dtype, count=24, width=1024):
    """In bytes of float32, their weights are those of `deep_model`."""
    constants = {f"w{i}": (random_array(width // 2, width // 2, 2, 2) / width).astype(dtype) for i in range(count)}
    pads = [0, 0, 1, 1]
    nodes = []
    for i in range(count):
        nodes += [node(operator, f"x{i} w{i}", f"p{i}", pads=pads), node("Tanh", f"p{i}", f"x{i + 1}")]
    rows = (dtype, ["n", width // 2, 1, 1])
    return make_model(nodes, {"x0": rows}, {f"x{count}": rows}, constants), rows


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize(("operator", "dtype"), [("Conv", np.float16), ("ConvTranspose", np.float32)])
def test_an_engine_holds_widened_or_rearranged_weights_once(operator, dtype, history, tmp_path):
    model, rows = deep_convolutions(operator, dtype)
    onnx.save(in_both_branches(model, rows) if history == "two branches" else model, tmp_path / "model.onnx")
    code = HISTORIES[history].replace("cache=False", 'cache=False, tuning="never"')
    assert growth("RssAnon", code, tmp_path / "model.onnx") < 1.3 * 96 * 2**20


def test_a_recurrence_holds_16_bit_weights_once(tmp_path):
    hidden = 2048
    constants = {"w": random_array(1, 4 * hidden, 1, dtype=np.float16)}
    constants["r"] = random_array(1, 4 * hidden, hidden, dtype=np.float16)
    nodes = [node("LSTM", "x w r", "y", hidden_size=hidden)]
    onnx.save(make_model(nodes, {"x": (np.float16, [9, 1, 1])}, ["y"], constants), tmp_path / "model.onnx")
    assert growth("RssAnon", HISTORIES["built"], tmp_path / "model.onnx") < 1.3 * constants["r"].size * 4


# A node that reads x and w, and the shapes of these.
READERS = {
    "Conv": (node("Conv", "x w", "y"), [1, 67, 2, 2], (270, 67, 2, 2)),
    "Winograd": (node("Conv", "x w", "y"), [1, 96, 14, 14], (96, 96, 3, 3)),
    "ConvTranspose": (node("ConvTranspose", "x w", "y"), [1, 67, 1, 1], (67, 170, 2, 3)),
    "even phases": (node("ConvTranspose", "x w", "y", strides=[2, 2], group=2), [1, 134, 2, 2], (134, 131, 2, 2)),
    "uneven phases": (node("ConvTranspose", "x w", "y", strides=[2, 3]), [1, 67, 2, 2], (67, 90, 3, 4)),
    "recurrence": (node("GRU", "x v w", "y", hidden_size=150), [9, 1, 3], (1, 450, 150)),
    "element-wise": (node("Mul", "x w", "y"), [300], (251, 300)),
}


def reader_model(reader, weights, is_constant=True):
    layer, shape, _ = READERS[reader]
    ports = {"x": (weights.dtype, shape)}
    constants = {"v": random_array(1, 450, 3, seed=1).astype(weights.dtype)} if "v" in layer.input else {}
    (constants if is_constant else ports)["w"] = weights
    return make_model([layer], ports, ["y"], constants, opset=22)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("has_nans", [False, True])
def test_every_16_bit_code_is_saved_as_it_was(reader, dtype, has_nans):
    codes = np.arange(1 << 16, dtype=np.uint16)
    if not has_nans:
        codes = codes[codes & 0x7FFF <= np.array(np.inf, dtype).view(np.uint16)]
    model = reader_model(reader, np.resize(codes, READERS[reader][2]).view(dtype))
    saved = propfan.build(model, device="none", cache=False).to_bytes()
    engine = propfan.load(saved, device="cpu", tuning="never")
    for _ in range(2):  # the weights go again after each time
        assert engine.to_bytes() == saved


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_widened_or_rearranged_weights_give_the_same_results(reader, dtype):
    """As when each run is given them. Sums of small integers hardly depend on the tactic."""
    _, shape, weight_shape = READERS[reader]
    x, weights = ((random_array(*sizes, dtype=np.int8) % 3 - 1).astype(dtype) for sizes in (shape, weight_shape))
    options = {"device": "cpu", "tuning": "never", "cache": False}
    engine = propfan.build(reader_model(reader, weights), **options)
    given = propfan.build(reader_model(reader, weights, is_constant=False), **options)
    expected = given.run({"x": x, "w": weights})["y"]
    for same in (engine, propfan.load(engine.to_bytes(), device="cpu", tuning="never"), engine.clone("cpu"), engine):
        assert_close(same.run({"x": x})["y"], expected, rtol=0, atol=1e-3)


def test_16_bit_weights_that_another_node_reads_stay():
    weights, x = random_array(270, 67, 2, 2, dtype=np.float16), random_array(1, 67, 2, 2, dtype=np.float16)
    inputs = {"x": x, "rows": np.arange(270)}
    model = make_model([READERS["Conv"][0], node("Gather", "w rows", "z")], inputs, ["y", "z"], {"w": weights})
    results = propfan.build(model, device="cpu", cache=False).run(inputs)
    np.testing.assert_array_equal(results["z"], weights)
    assert relative_error(results["y"].ravel(), weights.reshape(270, -1).astype(np.float32) @ x.ravel()) < 1e-3


DECODE = """
engine = propfan.load(sys.argv[1], device="cpu")
context = engine.make_context()
context.carry_cache()
for new, total in [(1, 1), (1, 2), (2, 4)]:
    context.run({"input_ids": [[7] * new], "attention_mask": [[1] * total]})
"""


def test_a_decoder_never_holds_the_weights_twice(tmp_path, monkeypatch):
    """The largest weight is briefly there in both forms, so this decoder has many."""
    monkeypatch.setattr(decoders, "HEAD", 256)
    monkeypatch.setattr(decoders, "WIDTH", 1024)
    monkeypatch.setattr(decoders, "TOKENS", 2000)
    propfan.build(model := decoders.group_query(), device="none", cache=False).save(tmp_path / "engine")
    assert growth("VmHWM", DECODE, tmp_path / "engine") < 1.4 * model.ByteSize()


def tie_embeddings(model):
    table, head = (tensor for tensor in model.graph.initializer if decoders.TOKENS in tensor.dims)
    model.graph.node.insert(0, node("Transpose", table.name, head.name))
    model.graph.initializer.remove(head)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_decoder_holds_the_weights_once_for_all_its_programs(is_tied, tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "TOKENS", 400_000 if is_tied else 200_000)
    model = decoders.group_query()
    if is_tied:
        tie_embeddings(model)
    propfan.build(model, device="none", cache=False).save(tmp_path / "engine")
    assert growth("RssAnon", DECODE + "engine.save(sys.argv[1])", tmp_path / "engine") < 1.3 * model.ByteSize()
    empty = np.zeros((1, decoders.GROUPS, 0, decoders.HEAD), np.float32)
    inputs = next(decoders.conversation([3])) | {f"past_key_values.{name}": empty for name in decoders.CACHES}
    logits = propfan.load(tmp_path / "engine", device="cpu").run(inputs)["logits"]
    assert relative_error(logits, oracle(model, inputs)["logits"]) < 1e-5
