"""The CPU's kernels that pick, order, accumulate and interpolate, on each instruction set, against the reference."""

import itertools

import numpy as np
import onnx
import pytest

import propfan
from support import assert_close, make_model, node, node_model, random_array

COMMON = [np.float32, np.int32, np.int64]
SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-42, -1e-42])

pytestmark = pytest.mark.usefixtures("instruction_set")


def compare(op_type, inputs, constants=None, outputs=("y",), tolerance=0, tactic=None, **attributes):
    """Also checks that no layer is left to the evaluator, and that the number of threads changes no bit."""
    model = node_model(op_type, inputs, outputs, constants, **attributes)
    one, three = (propfan.build(model, device="cpu", threads=count) for count in (1, 3))
    actual = three.run(inputs)
    assert_close(actual, one.run(inputs), rtol=0, atol=0)
    assert_close(actual, propfan.build(model, device="reference").run(inputs), rtol=tolerance, atol=tolerance)
    tactics = [layer.tactic for layer in three.layers]
    assert "evaluator" not in tactics
    assert tactic is None or tactic in tactics
    return tactics


def numbers(shape, dtype, special=False):
    """With many ties."""
    x = np.round(random_array(*shape) * 20).astype(np.int64).astype(dtype)
    if special and dtype == np.float32:
        x.flat[::53] = np.resize(SPECIAL, x.flat[::53].shape)
    return x


AXES = [((1, 1), 1), ((70, 7), 1), ((9, 16), 1), ((5, 32003), 1), ((3, 21, 1031), 1), ((300, 2), 0), ((2, 1, 17), 1)]


@pytest.mark.parametrize("dtype", [*COMMON, np.uint8, np.float16])
@pytest.mark.parametrize(("op_type", "last"), [("ArgMax", 0), ("ArgMax", 1), ("ArgMin", 0), ("ArgMin", 1)])
def test_places_of_extremes(op_type, last, dtype):
    for shape, axis in AXES:
        for special in {False, dtype == np.float32}:
            compare(op_type, {"x": numbers(shape, dtype, special)}, axis=axis, select_last_index=last)


@pytest.mark.parametrize("dtype", COMMON)
@pytest.mark.parametrize(("shape", "axis"), AXES)
def test_running_sums(shape, axis, dtype):
    x = random_array(*shape) if dtype == np.float32 else numbers(shape, dtype) * (np.iinfo(dtype).max // 200)
    compare("CumSum", {"x": x}, {"axis": np.array(axis)})


@pytest.mark.parametrize(
    ("op_type", "dtype"),
    [*itertools.product(["ReduceSum", "ReduceProd", "ReduceMin", "ReduceMax"], COMMON[1:]), ("ReduceMin", np.int8)],
)
def test_totals_of_integers(op_type, dtype):
    for shape, axes in [*AXES, ((4, 5, 67), (0, 2))]:
        compare(op_type, {"x": numbers(shape, dtype) | 1}, {"axes": np.array(axes).reshape(-1)})


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint8])
@pytest.mark.parametrize("op_type", ["ReduceMin", "ReduceMax"])
def test_extremes_of_no_small_integers(op_type, dtype):
    compare(op_type, {"x": np.zeros((3, 0), dtype)}, {"axes": np.array([1])})


def test_totals_of_booleans_and_products_of_floats():
    for shape, axis in AXES:
        axes = {"axes": np.array([axis])}
        compare("ReduceMax", {"x": random_array(*shape) > 2}, axes)
        compare("ReduceProd", {"x": 1 + random_array(*shape) / 100}, axes, tolerance=1e-6)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("rows", "length", "count"), [(1, 1, 1), (900, 8, 2), (7, 64, 64), (3, 65, 2), (5, 32003, 50), (4, 3000, 900)]
)
def test_top_k(rows, length, count, largest):
    shape = (rows, length)
    rising = np.sort(random_array(*shape))
    some_nans = np.where(random_array(*shape) > -1, np.float32(np.nan), rising)
    for x in (numbers(shape, np.float32, special=True), rising, -rising, some_nans, numbers(shape, np.int64)):
        compare("TopK", {"x": x}, {"k": np.array([count])}, ("values", "indices"), largest=largest)


@pytest.mark.parametrize("shape", [(1,), (77,), (300, 501), (3, 5, 7)])
def test_non_zero(shape):
    compare("NonZero", {"x": random_array(*shape) > 0.5})
    compare("NonZero", {"x": np.maximum(random_array(*shape), 0)})


@pytest.mark.parametrize("op_type", ["NonZero", "Compress"])
def test_true_places_are_listed_in_a_sweep(op_type):
    ports = {"mask": (np.bool_, ["n"])}
    inputs = ports if op_type == "NonZero" else {"x": (np.float32, ["n"])} | ports
    engine = propfan.build(make_model([node(op_type, list(inputs), "y")], inputs, ["y"]), device="cpu")
    assert [layer.tactic for layer in engine.layers].count("sweep") == 2
    for size, bound in itertools.product([0, 1, 8, 63, 64, 1000, 70001], [-9, -2, 0, 2.5, 9]):
        values = {"x": random_array(size), "mask": random_array(size) > bound}
        expected = np.stack(np.nonzero(values["mask"])) if op_type == "NonZero" else values["x"][values["mask"]]
        np.testing.assert_array_equal(engine.run({name: values[name] for name in inputs})["y"], expected, strict=True)


def test_halving_an_image_is_one_layer():
    inputs = {"x": random_array(2, 3, 40, 76)}
    constants = {"roi": np.float32([]), "scales": np.float32([1, 1, 0.5, 0.5])}
    compare("Resize", inputs, constants, tolerance=1e-6, mode="linear")
    assert len(propfan.build(node_model("Resize", inputs, ("y",), constants, mode="linear"), device="cpu").layers) == 1


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("size", [9, 17, 65, 66, 1001])
def test_every_other_element(size, dtype):
    for start in (0, 1):
        bounds = {"starts": [start], "ends": [size], "axes": [1], "steps": [2]}
        compare("Slice", {"x": (np.arange(3 * size) % 251).reshape(3, size).astype(dtype)}, bounds)


@pytest.mark.parametrize("dtype", COMMON)
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "min", "max"])
@pytest.mark.parametrize("columns", [1, 2, 9, 700])
def test_scatter_applies_updates_in_order(columns, reduction, dtype):
    rows = numbers((400, 1), np.int64) % 100 - 50
    updates = numbers((400, columns), dtype) % 3 - 1
    compare("ScatterND", {"x": numbers((50, columns), dtype), "rows": rows, "updates": updates}, reduction=reduction)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64, np.float16])
@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_with_own_elements(mode, dtype):
    compare("Pad", {"x": numbers((1, 33, 70, 131), dtype)}, {"pads": np.array([0, 0, 1, 3, 0, 0, 2, 1])}, mode=mode)
    compare("Pad", {"x": numbers((3, 20, 31, 5), dtype)}, {"pads": np.array([0, 4, 3, 0, 0, 1, 1, 0])}, mode=mode)
    compare("Pad", {"x": numbers((9, 50, 3), dtype)}, {"pads": np.array([0, 4, 2, 0, 0, 2])}, mode=mode)


@pytest.mark.parametrize(
    ("op_type", "axis"), [("Gather", 0), ("Gather", 1), ("GatherElements", 0), ("GatherElements", 1)]
)
@pytest.mark.parametrize("bad", [90, -91, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_is_an_error(op_type, axis, bad):
    indices = np.arange(-90, 90) if op_type == "Gather" else np.resize(np.arange(-90, 90), (90, 90))
    inputs = {"x": random_array(90, 90), "indices": indices}
    compare(op_type, inputs, axis=axis)
    engine = propfan.build(node_model(op_type, inputs, axis=axis), device="cpu")
    indices.flat[170] = bad
    with pytest.raises(propfan.Error, match="out of range"):
        engine.run(inputs)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.uint8])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("given", [(4, 30, 101), (1, 30, 101), (4, 30, 1)])
def test_gathered_elements_need_no_stored_positions(given, axis, dtype):
    x = numbers((5, 33, 103), dtype)
    inputs = {"x": x, "some": numbers(given, np.int64) % (2 * x.shape[axis]) - x.shape[axis]}
    nodes = [node("Expand", "some shape", "indices"), node("GatherElements", "x indices", "y", axis=axis)]
    described = {"x": (dtype, ["a", "b", "c"]), "some": inputs["some"]}
    model = make_model(nodes, described, ["y"], {"shape": np.array([4, 30, 101])})
    engine = propfan.build(model, device="cpu", threads=3, shapes={"x": x.shape})
    assert_close(engine.run(inputs), propfan.build(model, device="reference").run(inputs), rtol=0, atol=0)
    assert len(engine.layers) == 1


def test_one_element_gathered_along_a_middle_axis():
    compare("GatherElements", {"x": random_array(3, 50, 40), "i": numbers((3, 1, 40), np.int64) % 50}, axis=1)


@pytest.mark.parametrize("axes", [(1, 2), (2, 1)])
def test_gathers_along_neighbouring_axes_are_one_copy(axes):
    nodes = [node("Gather", "x i", "a", axis=axes[0]), node("Gather", "a j", "y", axis=axes[1])]
    inputs = {"x": random_array(3, 40, 40, 2), "i": np.arange(-40, 40, 3), "j": np.arange(-7, 33)}
    model = make_model(nodes, inputs, ["y"])
    engine = propfan.build(model, device="cpu", threads=3)
    assert len(engine.layers) == 1
    assert_close(engine.run(inputs), propfan.build(model, device="reference").run(inputs), rtol=0, atol=0)
    for name in "ij":
        with pytest.raises(propfan.Error, match="out of range"):
            engine.run(inputs | {name: inputs[name] + 9})


@pytest.mark.parametrize("mode", ["linear", "cubic", "nearest"])
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((1, 21, 33, 35), (1, 21, 130, 70)), ((2, 40, 50, 3), (2, 27, 100, 3)), ((1, 1, 9), (1, 1, 20))],
)
def test_resize(shape, sizes, mode):
    inputs = {"x": random_array(*shape)}
    model = make_model(
        [node("Resize", ["x", "", "", "sizes"], "y", mode=mode)], inputs, ["y"], {"sizes": np.array(sizes)}
    )
    engine = propfan.build(model, device="cpu", threads=3)
    assert_close(engine.run(inputs), propfan.build(model, device="reference").run(inputs), rtol=1e-5, atol=1e-5)
    assert mode == "nearest" or "gather sum" in [layer.tactic for layer in engine.layers]


@pytest.mark.parametrize(("mode", "padding"), [("linear", "zeros"), ("linear", "border"), ("cubic", "zeros")])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 32, 45])
def test_grid_sample(channels, mode, padding):
    x = random_array(2, channels, 19, 23)
    x[1, :, 0, 0] = np.nan  # where the taps outside the image point
    inputs = {"x": x, "grid": np.round(random_array(2, 40, 37, 2) * 64) / 64}
    compare("GridSample", inputs, tolerance=2e-5, tactic="gather sum", mode=mode, padding_mode=padding)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 20])
def test_a_weighted_sum_of_rows_checks_its_indices(width):
    nodes = [node("Gather", "x i", "a"), node("Gather", "x j", "b"), node("Mul", "a w", "p"), node("Mul", "b w", "q")]
    inputs = {"x": random_array(5, width), "i": np.arange(-5, 5), "j": np.arange(10) % 5, "w": random_array(10, 1)}
    model = make_model([*nodes, node("Add", "p q", "y")], inputs, ["y"])
    engine = propfan.build(model, device="cpu")
    assert [layer.tactic for layer in engine.layers] == ["gather sum"]
    assert_close(engine.run(inputs), propfan.build(model, device="reference").run(inputs))
    for bad in (5, -6):
        with pytest.raises(propfan.Error, match="out of range"):
            engine.run(inputs | {"j": np.full(10, bad)})


@pytest.mark.parametrize("op_type", ["Sin", "Cos", "Log", "Softplus", "Elu"])
def test_functions_are_accurate_over_all_floats(op_type):
    sizes = np.concatenate(
        [np.geomspace(1e-44, 3e38, 20001), np.arange(1, 30000) * np.pi / 2, np.linspace(0, 90, 9001)]
    )
    inputs = {"x": np.concatenate([np.float32(sizes), -np.float32(sizes), SPECIAL])}
    model = node_model(op_type, inputs)
    actual, expected = (propfan.build(model, device=device).run(inputs) for device in ("cpu", "reference"))
    assert_close(actual, expected, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Min", "Max", "Equal", "Less", "LessOrEqual"])
def test_int64_arithmetic(op_type):
    values = np.concatenate([numbers((130,), np.int64), [2**63 - 1, -(2**63), 2**32, -(2**31)]])
    compare(op_type, {"a": values[:, None], "b": values})


def test_casts_to_int64():
    small = random_array(1000) * 1e4
    for x in (small, np.concatenate([small, SPECIAL, np.float32([2**31, -3e9, 1e30])]), small > 0, np.int32(small)):
        compare("Cast", {"x": x}, to=onnx.TensorProto.INT64)


@pytest.mark.parametrize("length", [2, 3, 24, 767, 769, 1536, 1537, 5000])
@pytest.mark.parametrize("rows", [2, 301])
def test_a_row_that_repeats(rows, length):
    compare("Add", {"x": random_array(rows, length), "row": random_array(length)})
    compare("Mul", {"x": random_array(rows, length), "column": random_array(rows, 1)})
    compare("Where", {"row": random_array(length) > 0, "a": random_array(rows, length), "b": random_array(rows, 1)})


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("shape", [(2, 3, 1001), (2, 1001, 3), (1, 16, 16), (3, 21, 531), (1, 130, 67), (5, 7, 8)])
def test_transposition(shape, dtype):
    compare("Transpose", {"x": numbers(shape, dtype)}, perm=[0, 2, 1])


@pytest.mark.parametrize(("rows", "length"), [(1, 24), (13, 5), (1001, 24), (7, 700), (3, 2049)])
def test_norm_of_rows_that_go_together(rows, length):
    x = random_array(rows, length) + random_array(rows, 1)
    compare("LayerNormalization", {"x": x}, {"scale": random_array(length)}, tolerance=2e-5, tactic="rows")


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("op_type", ["AveragePool", "MaxPool"])
def test_pooling_of_few_channels(op_type, channels):
    inputs = {"x": numbers((40, channels, 21, 30), np.float32, special=op_type == "MaxPool")}
    compare(op_type, inputs, tolerance=1e-6, kernel_shape=[2, 2], strides=[2, 2])
    compare(op_type, inputs, tolerance=1e-6, kernel_shape=[3, 4], pads=[1, 2, 0, 1], dilations=[2, 3])


@pytest.mark.parametrize(
    ("channels", "filters", "kernel", "attributes"),
    [
        (8, 1, (3, 3), {"pads": [1] * 4}),
        (35, 1, (1, 11), {"pads": [0, 5, 0, 5]}),
        (48, 1, (5, 5), {"pads": [4] * 4, "dilations": [2, 2]}),
        (19, 2, (7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
        (5, 4, (1, 1), {}),
    ],
)
def test_depthwise_convolution_of_any_window(channels, filters, kernel, attributes):
    weights = {"w": random_array(channels * filters, 1, *kernel), "b": random_array(channels * filters)}
    inputs = {"x": random_array(2, channels, 12, 61)}
    tactics = compare("Conv", inputs, weights, tolerance=2e-5, group=channels, **attributes)
    assert {"depthwise", "depthwise planes"} & set(tactics)


@pytest.mark.parametrize(
    ("shape", "weights", "attributes"),
    [
        ((2, 70, 33, 33), (13, 70, 3, 3), {"dilations": [12, 12], "pads": [12] * 4}),
        ((1, 600, 9, 11), (64, 600, 3, 3), {"dilations": [36, 36], "pads": [36] * 4}),
        ((2, 40, 20, 9), (80, 20, 3, 2), {"dilations": [9, 1], "pads": [30, 0, 5, 1], "strides": [2, 1], "group": 2}),
        ((3, 64, 100), (15, 64, 5), {"dilations": [40], "pads": [160, 0]}),
        ((1, 32, 2, 9, 9), (15, 32, 3, 3, 3), {"pads": [1] * 6}),
    ],
)
@pytest.mark.parametrize("constant", [True, False])
def test_convolution_that_is_mostly_padding(shape, weights, attributes, constant):
    parameters = {"w": random_array(*weights) / 30, "b": random_array(weights[0])}
    inputs = {"x": random_array(*shape)} | ({} if constant else parameters)
    compare("Conv", inputs, parameters if constant else None, tolerance=2e-5, tactic="direct", **attributes)
