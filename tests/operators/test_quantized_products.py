"""Products and tables whose weights stay quantised, at sizes that fill no block, word or panel."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import propfan
from support import make_model, node, oracle, random_array, relative_error
from support.emulator import use_device
from support.operators import integers
from support.quantised import MICROSOFT, OPSETS, ROWS, n_bits, n_bits_model, packed


def assert_right(model, device, runs, tolerance=1e-5, **options):
    with use_device(device) as real_device:
        engine = propfan.build(model, device=real_device, **options)
        for inputs in runs:
            wanted = oracle(model, inputs)
            for name, result in engine.run(inputs).items():
                assert result.dtype == wanted[name].dtype
                assert relative_error(result, wanted[name]) < tolerance, (name, result.shape)
    return engine


def rows_of(depth, dtype=np.float32):
    return [{"x": random_array(1, rows, depth, dtype=dtype)} for rows in ROWS]


def details(model, kind):
    return [layer.detail for layer in propfan.build(model, device="none").layers if layer.kind == kind]


@pytest.mark.parametrize(("depth", "width", "block"), [(16, 1, 16), (77, 35, 32), (256, 128, 128), (1100, 70, 64)])
@pytest.mark.parametrize("zero_points", [None, "packed"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_products(device, bits, zero_points, depth, width, block):
    model = n_bits_model(depth, width, bits=bits, block=block, zero_points=zero_points)
    assert len(details(model, "Dequantise")) == 1
    assert_right(model, device, rows_of(depth))


def test_an_operand_whose_width_is_not_stated(device):
    product, constants = n_bits("x", "y", 64, 24)
    model = make_model([product], {"x": (np.float32, ["batch", "rows", "width"])}, ["y"], constants, OPSETS)
    engine = assert_right(model, device, rows_of(64), shapes={"x": ((1, 1, 1), (2, 4, 64), (2, 99, 99))})
    with pytest.raises(propfan.Error, match="63"):
        engine.run({"x": random_array(1, 2, 63)})


def test_a_product_in_a_loop_of_any_width(device):
    """The body's sizes are its own, so nothing says that they fit the weights until it runs."""
    product, constants = n_bits("state", "next", 48, 48)
    typed = helper.make_tensor_value_info
    inputs = [
        typed("i", TensorProto.INT64, []),
        typed("go", TensorProto.BOOL, []),
        typed("state", TensorProto.FLOAT, ["a", "b"]),
    ]
    outputs = [typed("on", TensorProto.BOOL, []), typed("next", TensorProto.FLOAT, ["a", "b"])]
    body = helper.make_graph([product, node("Identity", "go", "on")], "body", inputs, outputs)
    loop, described = node("Loop", ["trips", "", "x"], "y", body=body), (np.float32, ["rows", "width"])
    model = make_model([loop], {"x": described}, {"y": described}, constants | {"trips": np.array(3)}, OPSETS)
    assert_right(model, device, [{"x": random_array(rows, 48)} for rows in (1, 5)])


def test_zero_points_that_are_fractions(device):
    assert_right(n_bits_model(200, 40, zero_points="real"), device, rows_of(200))


@pytest.mark.parametrize("zero_points", [None, "packed"])
def test_a_model_in_float16(device, zero_points):
    model = n_bits_model(256, 72, zero_points=zero_points, dtype=np.float16)
    assert_right(model, device, rows_of(256, np.float16), tolerance=2e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2e-3), ("bf16", 2e-2)])
def test_a_lower_precision_keeps_the_codes(device, precision, tolerance):
    model = n_bits_model(512, 256)
    engine = assert_right(model, device, rows_of(512), tolerance, precision=precision)
    assert len(propfan.build(model, device="none", precision=precision).to_bytes()) < 1.1 * model.ByteSize()
    assert any(layer.kind == "MatMul" for layer in engine.layers)


def test_weights_beyond_float16_stay_float32(device):
    product, constants = n_bits("x", "y", 64, 32, gain=1e6)
    model = make_model([product], {"x": (np.float32, [1, "rows", 64])}, ["y"], constants, OPSETS)
    assert_right(model, device, rows_of(64), tolerance=2e-3, precision="fp16")


def test_sums_that_overflow_float16_are_widened(device):
    model = n_bits_model(256, 64)
    assert_right(model, device, [{"x": random_array(1, 3, 256) * 3e4}], tolerance=2e-3, precision="fp16")


def decoder_layer(width=96, inner=136):
    """Three products of one value and two of another, with each kind of epilogue."""
    shapes = {"q": ("x", width, 64), "k": ("x", width, 16), "v": ("x", width, 16), "o": ("mixed", 96, width)}
    shapes |= {"gate": ("h", width, inner), "up": ("h", width, inner), "down": ("inner", inner, width)}
    made = {name: n_bits(x, name, *sizes, bias=name in "qo") for name, (x, *sizes) in shapes.items()}
    nodes = [product for product, _ in made.values()]
    nodes += [node("Reshape", f"{name} heads", f"{name}_heads") for name in "qkv"]
    nodes += [
        node("Concat", "v_heads q_heads k_heads", "joined", axis=2),
        node("Reshape", "joined flat", "mixed"),
        node("Add", "o x", "h"),
        node("Sigmoid", "gate", "open"),
        node("Mul", "gate open", "silu"),
        node("Mul", "silu up", "inner"),
        node("Add", "down h", "sum"),
        node("Tanh", "sum", "y"),
    ]
    constants = {"heads": np.array([0, 0, -1, 8]), "flat": np.array([0, 0, -1])}
    for _, own in made.values():
        constants |= own
    typed = (np.float32, [1, "rows", width])
    return make_model(nodes, {"x": typed}, {"y": typed}, constants, OPSETS)


def test_products_of_one_value_are_joined(device):
    model = decoder_layer()
    assert len(details(model, "MatMul")) == 4
    assert_right(model, device, rows_of(96))


def test_products_of_other_forms_are_not_joined(device):
    (first, of_first), (second, of_second) = n_bits("x", "a", 64, 16, block=32), n_bits("x", "b", 64, 16, block=64)
    typed = (np.float32, [1, "rows", 64])
    model = make_model([first, second, node("Mul", "a b", "y")], {"x": typed}, ["y"], of_first | of_second, OPSETS)
    assert len(details(model, "MatMul")) == 2
    assert_right(model, device, rows_of(64))


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return integers(limits.min, limits.max + 1, *shape, dtype=dtype)


def dequantised(dtype, shape, axis, block, zero_points):
    """A node that makes `real`, and its constants."""
    by_block = [-(-size // block) if i == axis else size for i, size in enumerate(shape)] if block else [shape[axis]]
    constants = {"w": codes(dtype, *shape), "s": random_array(*by_block) / 16}
    if zero_points:
        constants["z"] = codes(dtype, *by_block)
    return node("DequantizeLinear", list(constants), "real", axis=axis, block_size=block), constants


KINDS = [(ml_dtypes.int4, 32), (ml_dtypes.uint4, 24), (ml_dtypes.int4, 5), (np.int8, 16), (np.uint8, 200)]
KINDS += [(ml_dtypes.int4, 0), (ml_dtypes.uint4, 0)]


@pytest.mark.parametrize("reader", ["MatMul", "Gemm", "Gather", "Slice", "across the blocks"])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("dtype", "block"), KINDS)
def test_dequantize_linear(device, dtype, block, zero_points, reader):
    depth, width = 75, 37
    shape = (depth, width) if reader in ("MatMul", "across the blocks") else (width, depth)
    along = 0 if reader == "MatMul" else 1
    weights, constants = dequantised(dtype, shape, along if block else 1 - along, block, zero_points)
    runs = [{"x": random_array(rows, depth)} for rows in (1, 11)]
    nodes = [node("Gemm", "x real", "y", transB=int(reader == "Gemm"), alpha=0.5)]
    if reader == "Gather":
        nodes, runs = [node("Gather", "real x", "y")], [{"x": integers(-width, width, rows, 3)} for rows in (1, 11)]
    if reader == "Slice":
        nodes = [node("Shape", "x", "end", end=1), node("Slice", "real start end", "few"), node("Add", "x few", "y")]
        constants["start"] = np.array([0])
    typed = (runs[0]["x"].dtype, ["rows", runs[0]["x"].shape[1]])
    model = make_model([weights, *nodes], {"x": typed}, ["y"], constants)
    [detail] = details(model, "Dequantise")
    assert (f"[{width}, {depth}]" in detail) == (reader in ("MatMul", "Gemm"))
    assert_right(model, device, runs)


def test_weights_by_channel_beside_quantised_activations_are_left_to_the_integer_kernels():
    weights, constants = dequantised(ml_dtypes.int4, (64, 48), 1, 0, False)
    nodes = [node("QuantizeLinear", "x step", "q"), node("DequantizeLinear", "q step", "rounded")]
    nodes += [weights, node("MatMul", "rounded real", "y")]
    model = make_model(nodes, {"x": (np.float32, [3, 64])}, ["y"], constants | {"step": np.float32(0.1)})
    assert details(model, "Dequantise") == []


@pytest.mark.parametrize("device", ["reference", "cpu", "emulator", "cuda"])
@pytest.mark.parametrize(
    ("bits", "zero_points", "dtype"),
    [(2, True, np.float32), (4, False, np.float32), (4, True, np.float16), (8, False, np.float16)],
)
def test_tables(device, bits, zero_points, dtype):
    """A GPU runs the decomposition."""
    constants = {"w": packed(50, 10 * bits), "s": random_array(50, 3, dtype=dtype)}
    if zero_points:
        constants["z"] = packed(50, -(-3 * bits // 8))
    lookup = node("GatherBlockQuantized", ["w", "x", *list(constants)[1:]], "y", block_size=32, bits=bits, **MICROSOFT)
    model = make_model([lookup], {"x": (np.int64, [2, "count"])}, {"y": (dtype, [2, "count", 80])}, constants, OPSETS)
    assert len(details(model, "Dequantise")) == 1
    runs = [{"x": integers(-50, 50, 2, count)} for count in (1, 70)]
    assert_right(model, device, runs, tolerance=1e-6 if dtype == np.float32 else 1e-3)
