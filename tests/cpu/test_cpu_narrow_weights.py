"""A MatMul's weights are packed in 16 bits where that changes none of them, and so changes no bit of a result."""

import ml_dtypes
import numpy as np
import pytest

import propfan
from support import make_model, node, random_array

TYPES = [ml_dtypes.bfloat16, np.float16]
ROWS = [1, 2, 6, 7, 13, 300]
GATE = [node("MatMul", "x gate", "g"), node("Relu", "g", "a"), node("MatMul", "x up", "u"), node("Mul", "a u", "y")]


def exact_in(dtype, *shape):
    return random_array(*shape).astype(dtype).astype(np.float32)


def tactics(engine):
    return [layer.tactic for layer in engine.layers if layer.kind == "MatMul"]


def narrow_tactic(dtype, instruction_set):
    return "direct" if (dtype, instruction_set) == (np.float16, "baseline") else f"direct {np.dtype(dtype)}"


def assert_same_bits(nodes, shape, weights, dtype=np.float32, rows=ROWS):
    """As an engine that is given its weights in each run, and packs them in float32. Returns the other engine."""
    ports = {"x": (dtype, shape)}
    engine = propfan.build(make_model(nodes, ports, ["y"], weights), device="cpu", precision="fp32", cache=False)
    plain = propfan.build(make_model(nodes, ports | weights, ["y"]), device="cpu", precision="fp32", cache=False)
    for count in rows:
        inputs = {"x": random_array(*[count if size == "n" else size for size in shape]).astype(dtype)}
        np.testing.assert_array_equal(engine.run(inputs)["y"], plain.run(inputs | weights)["y"])
    return engine


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(300, 128), (150, 255), (171, 201), (4500, 9), (4500, 70), (3, 90, 131)])
def test_the_same_bits(instruction_set, dtype, shape):
    weights = {"w": exact_in(dtype, *shape)}
    nodes = [node("MatMul", "x w", "p"), node("Relu", "p", "y")]
    engine = assert_same_bits(nodes, [*shape[:-2], "n", shape[-2]], weights)
    assert tactics(engine) == [narrow_tactic(dtype, instruction_set)]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(171, 201), (4500, 70), (3, 90, 131)])
def test_a_model_of_halves(instruction_set, dtype, shape):
    weights = {"w": random_array(*shape).astype(dtype)}
    engine = assert_same_bits([node("MatMul", "x w", "y")], [*shape[:-2], "n", shape[-2]], weights, dtype)
    assert tactics(engine) == [narrow_tactic(dtype, instruction_set)]


@pytest.mark.parametrize("types", [(np.float16, np.float32), (np.float32, ml_dtypes.bfloat16), TYPES])
def test_the_halves_of_a_gate_may_differ(types):
    weights = {"gate": exact_in(types[0], 200, 192), "up": exact_in(types[1], 200, 192)}
    assert len(assert_same_bits(GATE, ["n", 200], weights).layers) == 1


@pytest.mark.parametrize("dtype", TYPES)
def test_a_gate_in_a_model_of_halves_is_one_product(instruction_set, dtype):
    weights = {name: random_array(200, 192).astype(dtype) for name in ("gate", "up")}
    assert tactics(assert_same_bits(GATE, ["n", 200], weights, dtype)) == [narrow_tactic(dtype, instruction_set)]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("place", [(0, 0), (100, 77), (-1, -1)])
@pytest.mark.parametrize("number", [1 + 2.0**-23, 1e-45])
def test_one_weight_that_would_change_keeps_all_in_float32(dtype, place, number):
    weights = {"w": exact_in(dtype, 171, 201)}
    weights["w"][place] = number
    assert tactics(assert_same_bits([node("MatMul", "x w", "y")], ["n", 171], weights, rows=[1])) == ["direct"]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("is_widened", [False, True])
def test_every_number_is_saved_and_gathered_as_it_was(instruction_set, dtype, is_widened):
    table = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    table[np.isnan(table.astype(np.float32))] = np.nan  # a cast may change a NaN's payload
    table = np.resize(table, (251, 300)).astype(np.float32 if is_widened else dtype)
    nodes = [node("Gather", "table x", "e"), node("Transpose", "table", "turned"), node("MatMul", "e turned", "y")]
    model = make_model(nodes, {"x": (np.int64, ["n"])}, ["e", "y"], {"table": table})
    saved = propfan.build(model, device="none", precision="fp32").to_bytes()
    engine = propfan.load(saved, device="cpu")
    assert tactics(engine) == [narrow_tactic(dtype, instruction_set)]
    for reader in (engine, propfan.load(engine.to_bytes(), device="reference")):
        np.testing.assert_array_equal(reader.run({"x": np.arange(251)})["e"].view(np.uint8), table.view(np.uint8))
