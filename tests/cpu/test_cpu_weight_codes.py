"""The CPU's products with quantised weights, on each instruction set."""

import numpy as np
import pytest

import propfan
from support import assert_close, make_model, node, oracle, random_array, relative_error
from support.quantised import OPSETS, ROWS, n_bits, n_bits_model

pytestmark = pytest.mark.usefixtures("instruction_set")

SIZES = [(16, 1, 16), (77, 35, 32), (300, 128, 256), (1100, 70, 64)]


def tactics(engine):
    return [layer.tactic for layer in engine.layers]


def has_integer_kernel(bits):
    details = propfan.devices()[0].details
    return "VNNI" in details or (bits < 8 and "baseline" not in details)


def rounded(x, block):
    """What int8 keeps of each block of each row."""
    parts = np.split(x, range(block, x.shape[-1], block), axis=-1)
    largest = [np.abs(part).max(axis=-1, keepdims=True) for part in parts]
    return np.concatenate([np.rint(p * (127 / top)) * (top / 127) for p, top in zip(parts, largest, strict=True)], -1)


@pytest.mark.parametrize(("depth", "width", "block"), SIZES)
@pytest.mark.parametrize("zero_points", [None, "packed"])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("level", [0, 4])
def test_products(level, bits, zero_points, depth, width, block):
    model = n_bits_model(depth, width, bits=bits, block=block, zero_points=zero_points, level=level)
    engine, reference = propfan.build(model, device="cpu", threads=3), propfan.build(model, device="reference")
    rounds = level == 4 and has_integer_kernel(bits)
    assert tactics(engine) == ["codes by int8" if rounds else "codes by floats"]
    for rows in ROWS:
        x = random_array(1, rows, depth)
        expected = reference.run({"x": rounded(x, block) if rounds else x})
        assert_close(engine.run({"x": x}), expected, atol=3e-5)


@pytest.mark.parametrize("level", [0, 4])
def test_a_gate_is_one_product(level):
    gate, constants = n_bits("x", "gate", 128, 96, block=32, level=level)
    values, more = n_bits("x", "values", 128, 96, block=32, level=level)
    more["values_w"] = more["values_w"][::-1].copy()
    nodes = [gate, values, node("LeakyRelu", "gate", "open"), node("Mul", "open values", "y")]
    model = make_model(nodes, {"x": (np.float32, ["rows", 128])}, ["y"], constants | more, opset=OPSETS)
    engine, reference = propfan.build(model, device="cpu", threads=3), propfan.build(model, device="reference")
    rounds = level == 4 and has_integer_kernel(4)
    assert tactics(engine) == ["codes by int8" if rounds else "codes by floats"]
    for rows in (1, 7, 801):
        x = random_array(rows, 128)
        expected = reference.run({"x": rounded(x, 32) if rounds else x})
        assert relative_error(engine.run({"x": x})["y"], expected["y"]) < 1e-5


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_do_not_saturate(bits):
    product, constants = n_bits("x", "y", 512, 40, bits=bits, block=256, level=4)
    constants["y_w"][:] = 255
    x = np.float32([[1], [-1]]).repeat(512, axis=1)
    model = make_model([product], {"x": x}, {"y": (np.float32, [2, 40])}, constants, OPSETS)
    expected = propfan.build(model, device="reference").run({"x": x})
    assert_close(propfan.build(model, device="cpu").run({"x": x}), expected)


def test_rounding_is_as_close_as_onnx_runtimes():
    model, inputs = n_bits_model(512, 64, level=4), {"x": random_array(1, 9, 512)}
    exact = propfan.build(model, device="reference").run(inputs)["y"]
    error = relative_error(propfan.build(model, device="cpu").run(inputs)["y"], exact)
    assert error < 1.1 * max(relative_error(oracle(model, inputs)["y"], exact), 5e-3)


def test_fp32_never_rounds():
    model, inputs = n_bits_model(64, 32, level=4), {"x": random_array(1, 5, 64)}
    expected = propfan.build(model, device="reference").run(inputs)
    assert_close(propfan.build(model, device="cpu", precision="fp32").run(inputs), expected)


@pytest.mark.parametrize("level", [0, 4])
def test_extreme_rows_keep_to_themselves(level):
    model, x = n_bits_model(96, 20, level=level), random_array(1, 6, 96)
    x[0, 0, 70], x[0, 1, 3], x[0, 2], x[0, 3], x[0, 4] = np.nan, np.inf, 0, x[0, 3] * 1e-38, x[0, 4] * 1e30
    y, expected = (propfan.build(model, device=device).run({"x": x})["y"][0] for device in ("cpu", "reference"))
    assert np.isnan(y[0]).all() and not np.isfinite(y[1]).any()
    assert all(relative_error(y[row], expected[row]) < 2e-2 for row in range(2, 6))


@pytest.mark.parametrize("activation", ["Relu", "Tanh"])
@pytest.mark.parametrize("level", [0, 4])
def test_the_epilogue_is_in_the_kernel(level, activation):
    product, constants = n_bits("x", "p", 83, 83, bias=True, level=level)
    nodes, typed = [product, node("Add", "p x", "sum"), node(activation, "sum", "y")], (np.float32, ["rows", 83])
    model = make_model(nodes, {"x": typed}, {"y": typed}, constants, OPSETS)
    engine, reference = (propfan.build(model, device=device) for device in ("cpu", "reference"))
    assert len(engine.layers) == 1
    for rows in ROWS:
        inputs = {"x": rounded(random_array(rows, 83), 32)}
        assert_close(engine.run(inputs), reference.run(inputs))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_packed_weights_are_saved_as_they_were(dtype):
    model = n_bits_model(1100, 301, zero_points="packed", dtype=dtype)
    inputs = {"x": random_array(1, 3, 1100, dtype=dtype)}
    saved = propfan.build(model, device="cpu", cache=False).to_bytes()
    expected = propfan.build(model, device="reference").run(inputs)
    assert_close(propfan.load(saved, device="reference").run(inputs), expected, rtol=0, atol=0)
