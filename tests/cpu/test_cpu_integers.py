"""Products of 8-bit integers and the quantisation around them, on each instruction set, against the reference."""

import numpy as np
import onnx
import pytest

import propfan
from support import assert_close, make_model, node, oracle, parse_model, random_array, relative_error

BYTES = [np.uint8, np.int8]

pytestmark = pytest.mark.usefixtures("instruction_set")


def has_byte_kernels():
    return any(name in propfan.devices()[0].details for name in ("VNNI", "avx2"))


def codes(*shape, dtype, spread=1000, middle=0):
    """By default over the whole range of the type."""
    return ((random_array(*shape) * spread).astype(np.int64) + middle).astype(dtype)


def build(model, tactic):
    engine = propfan.build(model, device="cpu", threads=3)
    tactics = [layer.tactic for layer in engine.layers]
    assert "evaluator" not in tactics
    assert tactic in tactics or (tactic.startswith("int8") and not has_byte_kernels())
    return engine


def assert_exact(model, *runs, tactic="int8"):
    engine, reference = build(model, tactic), propfan.build(model, device="reference")
    for inputs in runs:
        assert_close(engine.run(inputs), reference.run(inputs), rtol=0, atol=0)
    return engine


def weights_of(kind, shape, columns):
    """The codes and their zero point. Few small ones spill on AVX2, and too many of the others would."""
    if kind == "symmetric":
        return codes(*shape, dtype=np.int8), np.int8(0)
    if kind == "by column":
        return codes(*shape, dtype=np.int8), codes(columns, dtype=np.int8)
    if kind == "unsigned":
        return codes(*shape, dtype=np.uint8), np.uint8(3)
    small = codes(*shape, dtype=np.uint8, spread=15, middle=128)
    small.flat[::401], small.flat[1::401] = 255, 255
    return small, np.uint8(120)


KINDS = ["symmetric", "by column", "unsigned", "small"]


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("depth", "columns"), [(2, 1), (7, 17), (66, 83), (768, 320)])
def test_matmul_is_exact(depth, columns, kind, dtype):
    w, w_zero = weights_of(kind, (depth, columns), columns)
    inputs = {"x": (dtype, [2, "rows", depth]), "zero": (dtype, [])}
    model = make_model([node("MatMulInteger", "x w zero w_zero", "y")], inputs, ["y"], {"w": w, "w_zero": w_zero})
    runs = [
        {"x": codes(2, rows, depth, dtype=dtype), "zero": np.array(zero).astype(dtype)}
        for rows, zero in [(1, 0), (2, 255), (7, 128), (140, 77), (0, 1)]
    ]
    assert_exact(model, *runs)


@pytest.mark.parametrize("share", [1, 50])
def test_the_largest_products_do_not_saturate(share):
    w = np.zeros((4000, 40), np.int8)
    rows = np.arange(4000) // 4 % share == 0
    w[rows, ::2], w[rows, 1::2] = -128, 127
    x = np.full((9, 4000), 255, np.uint8)
    engine = assert_exact(make_model([node("MatMulInteger", "x w", "y")], {"x": x}, ["y"], {"w": w}), {"x": x})
    np.testing.assert_array_equal(engine.run({"x": x})["y"], np.int64(x) @ np.int64(w))


CONVOLUTIONS = [
    ((2, 3, 19, 17), (21, 3, 7, 7), {"strides": [2, 2], "pads": [3, 2, 1, 3]}),
    ((1, 5, 13, 12), (70, 5, 3, 2), {"dilations": [2, 3]}),
    ((1, 64, 28, 28), (64, 64, 3, 3), {"pads": [1] * 4}),
    ((1, 6, 14, 14), (5, 6, 11, 11), {}),
    ((1, 128, 14, 14), (128, 4, 3, 3), {"group": 32, "pads": [1] * 4}),
    ((2, 21, 6, 7), (35, 3, 2, 3), {"group": 7}),
    ((1, 20, 5, 5), (140, 10, 1, 1), {"group": 2}),
    ((1, 9, 8, 8), (18, 1, 3, 3), {"group": 9, "pads": [1, 0, 0, 1]}),
    ((1, 96, 28, 28), (96, 1, 5, 5), {"group": 96, "pads": [2] * 4, "strides": [2, 1]}),
    ((2, 19, 12, 13), (19, 1, 9, 9), {"group": 19}),
    ((1, 70, 90), (70, 1, 31), {"group": 70, "pads": [15, 15], "dilations": [2]}),
    ((1, 6, 4, 5, 6), (8, 3, 2, 3, 2), {"group": 2, "pads": [1, 0, 1, 0, 1, 1]}),
]


def tactic_of(weights, attributes):
    return "int8 depthwise" if weights[:2] == (attributes.get("group"), 1) else "int8"


@pytest.mark.parametrize(("kind", "dtype"), list(zip(KINDS, [np.uint8, np.int8, np.int8, np.uint8], strict=True)))
@pytest.mark.parametrize(("shape", "weights", "attributes"), CONVOLUTIONS)
def test_convolution_is_exact(shape, weights, attributes, kind, dtype):
    w, w_zero = weights_of(kind, weights, weights[0])
    inputs = {"x": codes(*shape, dtype=dtype), "zero": np.array(101, dtype)}
    nodes = [node("ConvInteger", "x w zero w_zero", "y", **attributes)]
    model = make_model(nodes, inputs, ["y"], {"w": w, "w_zero": w_zero})
    assert_exact(model, inputs, tactic=tactic_of(weights, attributes))


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 0), (np.uint8, 131), (np.int8, -7)])
@pytest.mark.parametrize(("shape", "weights", "attributes"), CONVOLUTIONS[::4])
def test_requantised_convolution_is_exact(shape, weights, attributes, dtype, zero):
    """The scales are powers of two, so that some sums lie halfway between two codes."""
    constants = {
        "w": codes(*weights, dtype=np.int8, spread=2),
        "one": np.float32(1),
        "zero": np.array(zero, dtype),
        "w_scale": np.float32(2) ** -(np.arange(weights[0], dtype=np.float32) % 6),
        "w_zero": np.zeros(weights[0], np.int8),
        "bias": codes(weights[0], dtype=np.int32),
    }
    inputs = {"x": codes(*shape, dtype=dtype)}
    nodes = [node("QLinearConv", "x one zero w w_scale w_zero one zero bias", "y", **attributes)]
    assert_exact(make_model(nodes, inputs, ["y"], constants), inputs, tactic=tactic_of(weights, attributes))


@pytest.mark.parametrize(("channels", "window", "stride"), [(4, 3, 1), (6, 3, 2), (36, 1, 1), (44, 3, 2)])
@pytest.mark.parametrize("levels", [[0, 1, 127, 128, 129, 255], [0] * 30 + [255], [255]])
def test_high_codes_after_a_relu_do_not_saturate(channels, window, stride, levels):
    """AVX2 cuts such codes off. Every sum here is a float32, so the results are exact."""
    choose = np.random.default_rng(0).choice
    w = choose(np.int8([-128, 127]), (75, channels, window, window))
    constants = {"w": w, "half": np.float32(0.5), "zero": np.uint8(0)}
    nodes = [
        node("DequantizeLinear", "x half zero", "real"),
        node("DequantizeLinear", "w half", "weights"),
        node("Conv", "real weights", "y", strides=[stride] * 2, pads=[window // 2] * 4),
    ]
    inputs = {"x": choose(np.uint8(levels), (2, channels, 19, 17))}
    assert_exact(make_model(nodes, inputs, ["y"], constants), inputs)


@pytest.mark.parametrize("zero", [0, 140])
@pytest.mark.parametrize(("shape", "weights", "attributes"), CONVOLUTIONS[:2] + CONVOLUTIONS[4:])
def test_dequantised_convolution(shape, weights, attributes, zero):
    constants = {"w": codes(*weights, dtype=np.int8), "scale": np.float32(0.25), "zero": np.uint8(zero)}
    nodes = [
        node("DequantizeLinear", "x scale zero", "real"),
        node("DequantizeLinear", "w scale", "weights"),
        node("Conv", "real weights", "y", **attributes),
    ]
    inputs = {"x": codes(*shape, dtype=np.uint8)}
    model = make_model(nodes, inputs, ["y"], constants)
    actual = build(model, tactic_of(weights, attributes)).run(inputs)["y"]
    assert relative_error(actual, propfan.build(model, device="reference").run(inputs)["y"]) < 1e-6


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("activation", ["Identity", "Relu", "Gelu"])
@pytest.mark.parametrize("spelling", ["standard", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"])
def test_dynamically_quantised_layer_is_one_product(spelling, activation, by_column):
    depth, columns = 384, 150
    w, w_zero = weights_of("by column" if by_column else "small", (depth, columns), columns)
    w_scale = np.exp(random_array(*w_zero.shape)) / 3000
    nodes = [node("DynamicQuantizeLinear", "x", "q scale zero")]
    if spelling == "standard":
        nodes += [
            node("MatMulInteger", "q w zero w_zero", "sums"),
            node("Cast", "sums", "real", to=onnx.TensorProto.FLOAT),
            node("Mul", "scale w_scale", "both"),
            node("Mul", "real both", "scaled"),
            node("Add", "bias scaled", "biased"),
        ]
    elif spelling == "MatMulIntegerToFloat":
        nodes += [node(spelling, "q w scale w_scale zero w_zero bias", "biased", domain="com.microsoft")]
    else:
        nodes = [node(spelling, "x w w_scale w_zero bias", "biased", domain="com.microsoft")]
    nodes += [node("Add", "r biased", "sum"), node(activation, "sum", "y")]
    inputs = {"x": (np.float32, ["rows", depth]), "r": (np.float32, ["rows", columns])}
    constants = {"w": w, "w_zero": w_zero, "w_scale": np.float32(w_scale), "bias": random_array(columns)}
    model = make_model(nodes, inputs, ["y"], constants, {"": 21, "com.microsoft": 1})
    engine = propfan.build(model, device="cpu", threads=3, dims={"rows": 8})
    assert engine.layers[-1].tactic == "int8" or not has_byte_kernels()
    reference = propfan.build(model, device="reference")
    for rows in (1, 5, 300):
        run = {"x": random_array(rows, depth), "r": random_array(rows, columns)}
        assert relative_error(engine.run(run)["y"], reference.run(run)["y"]) < 1e-6


def test_sums_that_another_node_reads_are_kept():
    nodes = [
        node("MatMulInteger", "x w", "sums"),
        node("Cast", "sums", "real", to=onnx.TensorProto.FLOAT),
        node("Mul", "real by_row", "y"),
        node("MatMulInteger", "x w zero w_zero", "other"),
    ]
    inputs = {"x": codes(20, 20, dtype=np.uint8), "by_row": random_array(20, 1)}
    constants = {"w": codes(20, 20, dtype=np.int8), "zero": np.uint8(9), "w_zero": np.int8(-4)}
    assert_exact(make_model(nodes, inputs, ["y", "real", "other"], constants), inputs)


def test_dynamic_quantisation_is_exact():
    model = make_model(
        [node("DynamicQuantizeLinear", "x", "q scale zero")], {"x": (np.float32, ["n"])}, ["q", "scale", "zero"]
    )
    runs = [random_array(count) + shift for count in (1, 15, 64, 65, 1000, 400_003) for shift in (-9, 0, 9)]
    runs += [np.zeros(70, np.float32), np.arange(511, dtype=np.float32) / 2]
    assert_exact(model, *({"x": x} for x in runs), tactic="vectors")


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_range_finds_special_numbers_anywhere(special):
    nodes = [node("ReduceMin", "x", "low"), node("ReduceMax", "x", "high")]
    runs = [{"x": np.zeros((0, 3), np.float32)}]
    for place in (0, 17, 63, 150_000, 300_002):
        runs.append({"x": random_array(100_001, 3).copy()})
        runs[-1]["x"].flat[place] = special
    assert_exact(make_model(nodes, {"x": (np.float32, ["n", 3])}, ["low", "high"]), *runs, tactic="vectors")


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("activation", ["HardSwish", "Softplus"])
def test_an_activation_between_codes_is_a_table(activation, dtype):
    nodes = [
        node("DequantizeLinear", "x scale zero", "real"),
        node(activation, "real", "active"),
        node("Mul", "active real", "product"),
        node("QuantizeLinear", "product other zero", "y"),
    ]
    constants = {"scale": np.float32(0.03), "other": np.float32(0.11), "zero": np.array(60, dtype)}
    model = make_model(nodes, {"x": (dtype, ["n"])}, ["y"], constants)
    assert_exact(model, *({"x": codes(count, dtype=dtype)} for count in (1, 63, 200_009)), tactic="table")


def test_a_table_of_integer_arithmetic_on_a_few_bytes():
    nodes = [
        node("Cast", "x", "wide", to=onnx.TensorProto.INT64),
        node("Mul", "wide seven", "product"),
        node("Div", "product three", "quotient"),
        node("Cast", "quotient", "y", to=onnx.TensorProto.UINT8),
    ]
    inputs = {"x": codes(2, 3, dtype=np.int8)}
    model = make_model(nodes, inputs, ["y"], {"seven": np.array(7), "three": np.array(3)})
    assert_exact(model, inputs, tactic="table")


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("channels", [3, 64, 81])
def test_max_pooling_of_bytes(channels, dtype):
    inputs = {"x": codes(2, channels, 23, 20, dtype=dtype)}
    nodes = [node("MaxPool", "x", "y", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)]
    assert_exact(make_model(nodes, inputs, ["y"]), inputs, tactic="vectors")


@pytest.mark.parametrize("kind", KINDS)
def test_packed_weights_come_back_whole(kind):
    w, w_zero = weights_of(kind, (403, 301), 301)
    inputs = {"x": codes(5, 403, dtype=np.uint8), "zero": np.array(7, np.uint8)}
    model = make_model([node("MatMulInteger", "x w zero w_zero", "y")], inputs, ["y"], {"w": w, "w_zero": w_zero})
    stored = propfan.build(model, device="none").to_bytes()
    loaded = propfan.load(stored, device="cpu")
    expected = propfan.load(stored, device="reference").run(inputs)
    assert_close(loaded.run(inputs), expected, rtol=0, atol=0)
    assert_close(loaded.clone("reference").run(inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    ("op_type", "x", "weights", "axis", "attributes"),
    [
        ("MatMul", (2, 5, 130), (130, 70), 1, {}),
        ("Gemm", (5, 130), (70, 130), 0, {"transB": 1}),
        ("Conv", (2, 33, 6, 7), (35, 33, 3, 3), 0, {"pads": [1, 0, 2, 1]}),
        ("Conv", (2, 130, 3, 3), (70, 130, 1, 1), 0, {}),
    ],
)
def test_asymmetric_weights_between_quantize_and_dequantize(op_type, x, weights, axis, attributes, dtype, by_channel):
    count = (weights[axis],) if by_channel else ()
    constants = {"step": np.float32(0.03), "zero": np.uint8(100), "w": codes(*weights, dtype=dtype)}
    constants |= {"ws": np.abs(random_array(*count)) + np.float32(0.1), "wz": codes(*count, dtype=dtype) | dtype(1)}
    nodes = [
        node("QuantizeLinear", "x step zero", "q"),
        node("DequantizeLinear", "q step zero", "real"),
        node("DequantizeLinear", "w ws wz", "factors", axis=axis),
        node(op_type, "real factors", "p", **attributes),
        node("Relu", "p", "y"),
    ]
    inputs = {"x": random_array(*x)}
    model = make_model(nodes, inputs, ["y"], constants)
    expected = propfan.build(model, device="reference").run(inputs)["y"]
    assert relative_error(build(model, "int8").run(inputs)["y"], expected) < 2e-6


def stored_weights(kind, shape):
    """Nodes that make `w`, and their constants. Less its zero point, each code is within 7 of 0."""
    centred = codes(*shape, dtype=np.int8) % 15 - 7
    if kind == "floats":
        return [node("QuantizeLinear", "given ws wz", "w", axis=0)], {"given": centred.astype(np.float32)}, np.int8(0)
    if kind == "int4":
        int4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
        return [], {"w": centred.astype(int4)}, np.zeros((), int4)
    zero = {"int8": np.int8(0), "uint8": np.uint8(128), "offset": np.uint8(31)}[kind]
    return [], {"w": (centred.astype(np.int32) + zero).astype(zero.dtype)}, zero


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("kind", ["int8", "uint8", "offset", "int4", "floats"])
@pytest.mark.parametrize("rows", [slice(0, 20, 1), slice(3, 13, 1), slice(18, 1, -2)], ids=str)
def test_small_weights_keep_their_codes_and_scales(tmp_path, rows, kind, by_channel):
    """The scales are powers of two, so the result is exact only with the model's own."""
    nodes, constants, zero = stored_weights(kind, (20, 16))
    count = (20,) if by_channel else ()
    constants |= {"ws": np.exp2(-np.resize(np.arange(1, 4, dtype=np.float32), count)), "wz": np.full(count, zero)}
    constants |= {"step": np.float32(0.25), "zero": np.uint8(100), "axes": np.array([0])}
    constants |= {name: np.array([getattr(rows, name)]) for name in ("start", "stop")} | {"by": np.array([rows.step])}
    nodes += [
        node("DequantizeLinear", "x step zero", "real"),
        node("DequantizeLinear", "w ws wz", "all", axis=0),
        node("Slice", "all start stop axes by", "some"),
        node("Gemm", "real some", "y", transB=1),
        node("QuantizeLinear", "y step zero", "q"),
    ]
    inputs = {"x": codes(5, 16, dtype=np.uint8)}
    engine = assert_exact(make_model(nodes, inputs, ["y", "q"], constants, {"": 21}), inputs)
    engine.save(tmp_path / "small.engine")
    loaded = propfan.load(tmp_path / "small.engine", device="cpu")
    assert [layer.tactic for layer in loaded.layers] == [layer.tactic for layer in engine.layers]


@pytest.mark.parametrize(
    "body",
    [
        "half = Mul(factor, real)  y = MatMul(half, first)",
        "wide = Cast<to = 1>(w)  weights = Mul(ws, wide)  y = MatMul(real, weights)",
        "weights = Concat<axis = 1>(first, second)  y = MatMul(real, weights)",
        "weights = Div(first, factor)  y = MatMul(real, weights)",
        "weights = Mul(first, ws)  y = MatMul(real, weights)",
        "weights = Gather<axis = 1>(first, columns)  y = MatMul(real, weights)",
    ],
)
def test_codes_that_are_moved_or_scaled_again_stay_codes(body):
    constants = {"w": codes(16, 8, dtype=np.int8), "u": codes(16, 24, dtype=np.int8), "columns": [7, 0, 0, 3]}
    constants |= {"ws": np.exp2(-np.arange(8, dtype=np.float32)), "factor": np.float32(0.5), "zero": np.uint8(100)}
    operands = "real = DequantizeLinear(x, factor, zero)  first = DequantizeLinear(w, ws)"
    operands += "  second = DequantizeLinear(u, factor)"
    model = parse_model(f"g (uint8[n, 16] x) => (y) {{ {operands}  {body} }}", constants)
    assert_exact(model, {"x": codes(5, 16, dtype=np.uint8)})


@pytest.mark.parametrize(
    "weights",
    ["weights = DequantizeLinear<axis = 0>(w, ws)", "all = DequantizeLinear(w, step)  weights = Div(step, all)"],
)
def test_weights_that_are_no_codes_times_a_scale_for_each_column(weights):
    constants = {
        "w": codes(16, 16, dtype=np.int8) | 1,
        "ws": np.arange(1, 17, dtype=np.float32),
        "step": np.float32(0.5),
    }
    body = f"real = DequantizeLinear(x, step)  {weights}  y = MatMul(real, weights)"
    model, inputs = parse_model(f"g (int8[n, 16] x) => (y) {{ {body} }}", constants), {"x": codes(5, 16, dtype=np.int8)}
    assert relative_error(propfan.build(model, device="cpu").run(inputs)["y"], oracle(model, inputs)["y"]) < 1e-6
