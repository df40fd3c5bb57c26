"""The common operators on dynamic sizes and at their edges, which ONNX's own node tests leave out."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import propfan
from support import assert_close, check, make_model, node, node_model, oracle, parse_model, random_array

MOST = 2**63 - 1


def ints(*values):
    return np.array(values, np.int64)


def check_shapes(op_type, shapes, device, dynamic=None, using="onnxruntime", **arguments):
    """Runs one engine, whose input is dynamic on the `dynamic` axes or else on all, on each shape."""
    axes = range(len(shapes[0])) if dynamic is None else dynamic
    declared = [f"d{axis}" if axis in axes else size for axis, size in enumerate(shapes[0])]
    model = node_model(op_type, {"x": (np.float32, declared)}, **arguments)
    engine = propfan.build(model, device=device)
    for shape in shapes:
        inputs = {"x": random_array(*shape)}
        assert_close(engine.run(inputs), oracle(model, inputs, using))


BOUNDS = (-MOST - 1, -7, -1, 0, 2, 7, MOST)


def sliced(x, start, end, step):
    # ONNX clamps a start that lies before the first element, where Python gives nothing.
    return x[max(start, -len(x)) : end : step]


@pytest.mark.parametrize("step", [1, 3, -1, -2, MOST])
def test_slice_with_constant_bounds(step, device):
    pairs = list(itertools.product(BOUNDS, repeat=2))
    constants = {str(bound): ints(bound) for bound in BOUNDS} | {"axes": ints(0), "step": ints(step)}
    nodes = [node("Slice", f"x {start} {end} axes step", f"{start}:{end}") for start, end in pairs]
    model = make_model(nodes, {"x": (np.float32, ["N"])}, [item.output[0] for item in nodes], constants)
    engine = propfan.build(model, device=device)
    for x in map(random_array, (0, 1, 5, 9)):
        assert_close(engine.run({"x": x}), {f"{start}:{end}": sliced(x, start, end, step) for start, end in pairs})


@pytest.mark.parametrize("step", [2, -1])
def test_slice_with_bounds_from_data(step, device):
    inputs = {"x": (np.float32, ["N"]), "start": ints(0), "end": ints(0)}
    model = node_model("Slice", inputs, constants={"axes": ints(0), "step": ints(step)})
    engine = propfan.build(model, device=device)
    x = random_array(5)
    for start, end in itertools.product(BOUNDS, repeat=2):
        assert_close(engine.run({"x": x, "start": ints(start), "end": ints(end)}), {"y": sliced(x, start, end, step)})


def test_reshape_reports_sizes_that_do_not_divide(device):
    model = parse_model("g (float[N] x) => (float[M, 4] y) <int64[2] s = {-1, 4}> { [fold] y = Reshape(x, s) }")
    engine = check(model, {"x": random_array(8)}, device)
    with pytest.raises(propfan.Error, match=r"fold.*cannot reshape 6 elements"):
        engine.run({"x": random_array(6)})


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [(1, 2, 0, 1), (0, 7, 0, 9), (-1, 1, 1, -1)])
def test_pad(mode, pads, device):
    engine = propfan.build(
        node_model("Pad", {"x": (np.float32, ["N", "M"])}, constants={"pads": ints(*pads)}, mode=mode), device=device
    )
    for x in (random_array(3, 4), random_array(2, 2)):
        cropped = x[max(-pads[0], 0) :, : x.shape[1] + min(pads[3], 0)]
        assert_close(engine.run({"x": x}), {"y": np.pad(cropped, np.maximum(pads, 0).reshape(2, 2).T, mode)})


POOLS = [
    {"kernel_shape": [3, 2], "strides": [2, 3], "ceil_mode": 1},
    {"kernel_shape": [3, 3], "strides": [3, 2], "pads": [1, 0, 1, 2], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "dilations": [2, 1], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [3, 4], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1]},
]
IMAGES = [(1, 2, 6, 7), (2, 2, 5, 4), (1, 2, 9, 8)]


@pytest.mark.parametrize("count_include_pad", [0, 1])
@pytest.mark.parametrize("attributes", POOLS)
def test_average_pool(attributes, count_include_pad, device):
    check_shapes("AveragePool", IMAGES, device, (0, 2, 3), opset=22, count_include_pad=count_include_pad, **attributes)


@pytest.mark.parametrize("storage_order", [0, 1])
@pytest.mark.parametrize("attributes", POOLS)
def test_max_pool_with_indices(attributes, storage_order, device):
    check_shapes(
        "MaxPool", IMAGES, device, (0, 2, 3), outputs="yi", opset=22, storage_order=storage_order, **attributes
    )


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_a_pool_has_no_results_where_no_window_fits(op_type, device):
    node = f"y = {op_type}<kernel_shape = [2, 2], strides = [2, 2]>(x)"
    engine = propfan.build(parse_model(f"g (float[1, 8, 4, n] x) => (float[1, 8, 2, m] y) {{ {node} }}"), device=device)
    assert engine.run({"x": np.ones((1, 8, 4, 1), np.float32)})["y"].shape == (1, 8, 2, 0)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_conv_pads_for_the_actual_size(auto_pad, device):
    constants = {"w": random_array(4, 1, 3, 2), "b": random_array(4)}
    check_shapes("Conv", IMAGES, device, (0, 2, 3), constants=constants, group=2, strides=[2, 2], auto_pad=auto_pad)


def test_conv_with_a_dynamic_kernel(device):
    model = node_model("Conv", {"x": (np.float32, [1, 2, 9]), "w": (np.float32, [3, 2, "K"])}, auto_pad="SAME_UPPER")
    engine = propfan.build(model, device=device)
    for size in (2, 5):
        inputs = {"x": random_array(1, 2, 9), "w": random_array(3, 2, size)}
        assert_close(engine.run(inputs), oracle(model, inputs))


@pytest.mark.parametrize(
    ("op_type", "arguments"),
    [
        ("Softmax", {"opset": 11, "axis": 1}),
        ("LogSoftmax", {"opset": 11}),
        ("Hardmax", {"opset": 11, "axis": 0}),
        ("Flatten", {"axis": 3}),
        ("Tile", {"constants": {"repeats": ints(2, 1, 0)}}),
        ("Tile", {"constants": {"repeats": ints(1, 3, 2)}}),
        ("Expand", {"constants": {"shape": ints(2, 1, 1, 1)}}),
        ("Trilu", {"constants": {"k": np.int64(-1)}, "upper": 0}),
        ("Split", {"outputs": "ab", "axis": 2, "num_outputs": 2}),
        ("Gather", {"constants": {"index": np.int64(-1)}, "axis": 1}),
        ("GatherElements", {"constants": {"indices": ints(-1, 0, 1).reshape(1, 1, 3)}, "axis": 2}),
        ("ReduceLogSumExp", {"constants": {"axes": ints(0, -1)}, "keepdims": 0}),
        ("ArgMin", {"axis": -2, "keepdims": 0}),
        ("GlobalMaxPool", {}),
        ("NonZero", {}),
    ],
)
def test_dynamic_sizes(op_type, arguments, device):
    check_shapes(op_type, [(2, 3, 4), (1, 1, 5), (3, 2, 3)], device, **arguments)


@pytest.mark.parametrize("scale_shape", [(3, 4), (4,), (1,), (2, 1, 4)])
def test_layer_norm_broadcasts_its_scale(scale_shape, device):
    constants = {"scale": random_array(*scale_shape), "bias": random_array(4)}
    check_shapes("LayerNormalization", [(2, 3, 4)], device, (), "onnx", constants=constants, axis=1)


def test_log_sum_exp_of_extremes(device):
    x = np.array([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]], np.float32)
    model = node_model("ReduceLogSumExp", {"x": x}, constants={"axes": ints(1)}, keepdims=0)
    check(model, {"x": x}, device, {"y": np.logaddexp(x[:, 0], x[:, 1])})


def test_half_norm_whose_squares_overflow(device):
    x = np.array([300, 400], np.float16)
    check(node_model("ReduceL2", {"x": x}, keepdims=0), {"x": x}, device, {"y": np.float16(500)})


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_range_from_data(dtype, device):
    names = ("start", "limit", "delta")
    engine = propfan.build(node_model("Range", dict.fromkeys(names, dtype(0))), device=device)
    for bounds in [(1, 10, 3), (1, 11, 3), (5, -2, -2), (3, 3, 1), (4, 0, 1)]:
        assert_close(
            engine.run(dict(zip(names, map(dtype, bounds), strict=True))), {"y": np.arange(*bounds, dtype=dtype)}
        )
    with pytest.raises(propfan.Error, match="delta"):
        engine.run(dict(zip(names, map(dtype, (0, 1, 0)), strict=True)))


@pytest.mark.parametrize("start", [0, 0.5, -1.25, 3.5])
def test_float_range_over_a_size_reads_nothing_back(start, device):
    graph = """g (float[N] x) => (float[M] y) {
        n = Size(x)
        limit = Cast <to = 1> (n)
        y = Range(start, limit, one)
    }"""
    model = parse_model(graph, {"start": np.float32(start), "one": np.float32(1)})
    engine = propfan.build(model, device=device)
    for size in (5, 0, 3, 70):
        assert_close(engine.run({"x": random_array(size)}), {"y": np.arange(start, size, dtype=np.float32)})
    reads_back = "ReadDims" in [layer.kind for layer in engine.layers]
    assert reads_back == (device == "reference" and start != 0)


@pytest.mark.parametrize(
    ("op_type", "indices"), [("GatherElements", [[0, 3], [0, 0]]), ("GatherND", [[0, 3]]), ("Gather", [-3])]
)
def test_index_out_of_range_on_its_own_axis(op_type, indices, device):
    inputs = {"x": random_array(2, 3), "indices": np.array(indices)}
    attributes = {"axis": 1} if op_type == "GatherElements" else {}
    engine = propfan.build(node_model(op_type, inputs, **attributes), device=device)
    with pytest.raises(propfan.Error, match="index"):
        engine.run(inputs)


@pytest.mark.parametrize(
    ("mode", "expected"), [("up", [1, 2, 2, 4]), ("down", [1, 1, 1, 2]), ("nearest", [1, 1, 2, 4])]
)
def test_cast_rounds_to_powers_of_two(mode, expected, device):
    x = np.array([1, 1.25, 1.5, 3.9], np.float32)
    model = node_model("Cast", {"x": x}, opset=24, to=24, round_mode=mode)
    check(model, {"x": x}, device, {"y": np.array(expected, np.float32).astype(ml_dtypes.float8_e8m0fnu)})


def test_dropout_in_training_mode(device):
    x = np.ones(4000, np.float32)
    model = node_model("Dropout", {"x": x, "ratio": np.float32(0), "training": np.True_}, "ym")
    engine = propfan.build(model, device=device)
    results = engine.run({"x": x, "ratio": np.float32(0.75), "training": np.True_})
    assert 800 < results["m"].sum() < 1200
    assert_close(results["y"], results["m"] * np.float32(4))
    assert_close(engine.run({"x": x, "ratio": np.float32(0.75), "training": np.False_}), {"y": x, "m": x > 0})


def test_a_computed_size_of_zero_is_reshapes_code(device):
    model = parse_model("g (float[A, B] x, float[C, D] z) => (float[?, ?] y) { s = Shape(z)  y = Reshape(x, s) }")
    for x, z in [((3, 4), (0, 4)), ((0, 4), (0, 0)), ((3, 4), (6, 2))]:
        check(model, {"x": random_array(*x), "z": random_array(*z)}, device)


def test_a_computed_size_of_zero_never_gives_another_shape_than_the_code(device):
    model = parse_model(
        """g (float[A, B, C] x) => (float[?, ?] y) {
            s = Shape<end = 2>(x)
            rows = ReduceProd(s)
            columns = Shape<start = 2>(x)
            shape = Concat<axis = 0>(rows, columns)
            y = Reshape(x, shape)
        }"""
    )
    engine = check(model, {"x": random_array(0, 3, 4)}, device)
    assert engine.run({"x": random_array(2, 0, 4)})["y"].shape == (0, 4)  # as a code, the 0 would not fit
    with pytest.raises(propfan.Error, match="allowzero"):
        engine.run({"x": random_array(2, 0, 0)})  # as a code, it gives 2x0


def test_hardmax_along_an_empty_axis(device):
    engine = propfan.build(node_model("Hardmax", {"x": (np.float32, [2, "N"])}), device=device)
    for x, y in (([[], []], [[], []]), ([[-3, -1], [-2, -2]], [[0, 1], [1, 0]])):
        assert_close(engine.run({"x": np.array(x, np.float32)}), {"y": np.array(y, np.float32)})


@pytest.mark.parametrize("opset", [6, 21])
def test_clip_without_bounds_in_the_attributes_keeps_to_finite_numbers(opset, device):
    x = np.array([-np.inf, 1, np.inf], np.float32)
    expected = np.nan_to_num(x) if opset == 6 else x
    check(node_model("Clip", {"x": x}, opset=opset), {"x": x}, device, {"y": expected})
