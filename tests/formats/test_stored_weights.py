"""Quantised weights and tied embeddings are held once: while they are built, in the file, and on the CPU."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import propfan
from support import ROOT, assert_close, make_model, node, oracle, random_array, relative_error
from support.operators import integers
from support.quantised import MICROSOFT, OPSETS, n_bits

DATA = ROOT / "tests/data"
KINDS = ["transposed", "two copies", "quantised", "quantised twice"]


def tied(kind, words=1003, width=160, dtype=np.float32):
    """Embeds tokens and multiplies by the same weights. Also gives the size of those."""
    if kind.startswith("quantised"):
        head, constants = n_bits("h", "y", width, words, dtype=dtype)
        size = sum(array.nbytes for array in constants.values())
        constants |= {"shape": np.array([words, -1]), "copy": constants["y_w"].reshape(words, -1)}
        table = "copy" if kind == "quantised twice" else "rows"
        lookup = node("GatherBlockQuantized", f"{table} x y_s", "e", block_size=32, **MICROSOFT)
        nodes = [node("Reshape", "y_w shape", "rows"), lookup, node("Tanh", "e", "h"), head]
    else:
        table = random_array(words, width, dtype=dtype)
        size, constants = table.nbytes, {"table": table, "copy": table.T.copy()}
        nodes = [node("Gather", "table x", "e"), node("Tanh", "e", "h"), node("Transpose", "table", "turned")]
        nodes.append(node("MatMul", ["h", "copy" if kind == "two copies" else "turned"], "y"))
    outputs = {"e": (dtype, [1, "n", width]), "y": (dtype, [1, "n", words])}
    return make_model(nodes, {"x": (np.int64, [1, "n"])}, outputs, constants, OPSETS), size


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_tied_embeddings_are_stored_once(device, kind, dtype):
    model, size = tied(kind, dtype=dtype)
    built = propfan.build(model, device=device, cache=False)
    runs = [{"x": np.array([[-1]])}, {"x": integers(-1003, 1003, 1, 70)}]
    first = [built.run(inputs) for inputs in runs]
    saved = built.to_bytes()
    assert len(propfan.build(model, device="none").to_bytes()) < 1.3 * size
    for inputs, results in zip(runs, first, strict=True):
        for again in (results, propfan.load(saved, device=device).run(inputs)):
            for name, expected in oracle(model, inputs).items():
                assert relative_error(again[name], expected) < (1e-5 if dtype == np.float32 else 2e-3)


def test_a_matrix_that_differs_in_one_weight_is_not_tied():
    table = random_array(300, 70)
    other = table.T.copy()
    other[-1, -1] += 1
    nodes, inputs = [node("Gather", "table x", "e"), node("MatMul", "e other", "y")], {"x": np.array([299, 3])}
    model = make_model(nodes, inputs, ["y"], {"table": table, "other": other})
    assert_close(propfan.build(model, device="cpu").run(inputs), oracle(model, inputs))


def test_an_index_beyond_a_tied_table_is_an_error():
    with pytest.raises(propfan.Error, match="index 1003 is out of range"):
        propfan.build(tied("transposed")[0], device="cpu").run({"x": np.array([[1003]])})


def test_both_branches_of_an_if_share_quantised_weights(device):
    """As in a merged decoder, whose branches capture the weights of the main graph."""
    product, constants = n_bits("x", "y", 500, 300, zero_points="packed")

    def branch(activation):
        nodes = [product, node(activation, "y", activation)]
        return onnx.helper.make_graph(nodes, activation, [], [onnx.helper.make_empty_tensor_value_info(activation)])

    choice = node("If", "first", "z", then_branch=branch("Relu"), else_branch=branch("Tanh"))
    inputs = {"x": (np.float32, ["n", 500]), "first": np.array(True)}
    model = make_model([choice], inputs, {"z": (np.float32, ["n", 300])}, constants, OPSETS)
    stored = propfan.build(model, device="none", cache=False)
    assert [layer.kind for layer in stored.layers].count("Dequantise") == 2
    assert stored.weight_bytes < 1.3 * model.ByteSize()
    engine = propfan.build(model, device=device)
    for first in (True, False):
        given = {"x": random_array(3, 500), "first": np.array(first)}
        assert_close(engine.run(given), oracle(model, given))


def growth(model, folder, device, field):
    """How much that field of the status of a new process grows, when it builds the model."""
    onnx.save(model, folder / "model.onnx", save_as_external_data=True)
    script = """
import re, sys, propfan
def held(): return int(re.findall(sys.argv[3] + r":\\s*(\\d+)", open("/proc/self/status").read())[0]) * 1024
before = held()
engine = propfan.build(sys.argv[1], device=sys.argv[2], cache=False)
if sys.argv[2] == "none": engine.save(sys.argv[1] + ".engine")
print(held() - before)
"""
    return int(subprocess.check_output([sys.executable, "-c", script, folder / "model.onnx", device, field]))


@pytest.mark.parametrize(("kind", "width"), [("transposed", 512), ("quantised", 4096)])
def test_the_cpu_holds_tied_embeddings_once(tmp_path, kind, width):
    model, size = tied(kind, words=20000, width=width)
    assert growth(model, tmp_path, "cpu", "RssAnon") < 1.4 * size


@pytest.mark.parametrize(("dtype", "share"), [(np.float16, 1), (np.float32, 0.5)])
def test_the_cpu_holds_weights_that_fit_16_bits_in_those(tmp_path, dtype, share):
    model, size = tied("transposed", words=40000, width=1024, dtype=dtype)
    table = model.graph.initializer[0]
    values = onnx.numpy_helper.to_array(table).astype(np.float16).astype(dtype)
    table.CopyFrom(onnx.numpy_helper.from_array(values, table.name))
    assert growth(model, tmp_path, "cpu", "RssAnon") < 1.3 * share * size


def test_a_build_holds_quantised_weights_once(tmp_path):
    nodes, constants = [], {}
    for i in range(20):
        for name in ("gate", "up"):
            product, own = n_bits(f"x{i}", f"{name}{i}", 2048, 2048)
            nodes, constants = [*nodes, product], constants | own
        nodes.append(node("Mul", f"gate{i} up{i}", f"x{i + 1}"))
    size = sum(array.nbytes for array in constants.values())
    model = make_model(nodes, {"x0": (np.float32, ["n", 2048])}, ["x20"], constants, OPSETS)
    assert growth(model, tmp_path, "none", "VmHWM") < 1.3 * size
    assert (tmp_path / "model.onnx.engine").stat().st_size < 1.01 * size


def test_a_stored_engine_with_quantised_rows_still_runs(device):
    """The file is never made again: if this fails, a change has broken the engines that users have stored."""
    engine = propfan.load(DATA / "format_1_dequantise.engine", device=device)
    outputs = engine.run(dict(np.load(DATA / "format_1_dequantise.inputs.npz")))
    expected = dict(np.load(DATA / "format_1_dequantise.outputs.npz"))
    assert list(outputs) == list(expected)
    for name, result in outputs.items():
        assert relative_error(result, expected[name]) < {"rounded": 2e-2, "half": 2e-3}.get(name, 1e-5), name
