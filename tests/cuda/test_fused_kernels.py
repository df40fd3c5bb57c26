"""What the GPU's generated kernels do in one pass: tiled transposes, Concats, pools, short reductions, activations."""

import math

import numpy as np
import pytest

import propfan
from support import assert_close, oracle, parse_model, random_array, relative_error
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"])

TYPES = {np.float32: "float", np.float16: "float16", np.int8: "int8", np.int64: "int64"}


def check(device, model, runs, rtol=1e-4, atol=1e-5):
    """Builds for the first of the runs, compares each with the oracle, and returns the layers."""
    with use_device(device) as name:
        engine = propfan.build(model, device=name, shapes={key: x.shape for key, x in runs[0].items()})
        for inputs in runs:
            assert_close(engine.run(inputs), oracle(model, inputs), rtol, atol)
        return engine.layers


def kernels(layers):
    return [layer.tactic.split()[-1] for layer in layers]


@pytest.mark.parametrize(
    ("shape", "permutation", "dtype", "kernel"),
    [
        ((2, 64, 16, 16), [0, 2, 3, 1], np.float16, "tiles"),
        ((2, 19, 23, 150), [0, 3, 1, 2], np.float32, "tiles"),
        ((1, 768, 196), [0, 2, 1], np.float16, "tiles"),
        ((3, 1000, 12), [0, 2, 1], np.int8, "tiles"),
        ((3, 13, 1001), [0, 2, 1], np.float32, "tiles"),
        ((5, 7, 24, 40), [3, 1, 0, 2], np.float16, "tiles"),
        ((1, 1504, 1500), [0, 2, 1], np.float16, "tiles"),
        ((2, 3, 80, 80), [0, 2, 3, 1], np.float32, "elements"),
        ((2, 40, 30, 16), [0, 2, 1, 3], np.float32, "elements"),
        ((1, 200, 100), [0, 2, 1], np.int64, "elements"),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_transpose_of_the_last_axis_goes_through_tiles(device, shape, permutation, dtype, kernel, is_dynamic):
    sizes = ", ".join("abcd"[: len(shape)] if is_dynamic else map(str, shape))
    results = ", ".join("?" * len(shape))
    graph = (
        f"g ({TYPES[dtype]}[{sizes}] x) => ({TYPES[dtype]}[{results}] y) {{ y = Transpose<perm = {permutation}>(x) }}"
    )
    shapes = [shape, [size % 70 + 1 for size in shape], [1] * len(shape)] if is_dynamic else [shape]
    runs = [{"x": random_array(*each, dtype=dtype)} for each in shapes]
    assert kernels(check(device, parse_model(graph), runs, 0, 0)) == [kernel]


def test_tiles_with_arithmetic_on_both_sides_and_several_operands(device):
    graph = """g (float[n, 48, t] x, float[n, 96, t] z, float[n, t, 48] r) => (float[n, t, 48] y) {
      a = Mul(x, gain)  b = Transpose<perm = [0, 2, 1]>(a)
      half = Slice(z, start, end, axis)  c = Transpose<perm = [0, 2, 1]>(half)
      d = Mul(b, r)  e = Mul(c, r)  f = Relu(e)  y = Sub(d, f)
    }"""
    model = parse_model(graph, {"gain": random_array(48, 1), "start": [40], "end": [88], "axis": [1]})
    runs = [
        {"x": random_array(n, 48, t), "z": random_array(n, 96, t), "r": random_array(n, t, 48)}
        for n, t in [(2, 200), (3, 67)]
    ]
    assert kernels(check(device, model, runs)) == ["tiles"]


def test_a_transpose_that_is_also_read_at_other_places_is_not_staged(device):
    graph = """g (float[160, 160] x) => (float[160, 160] y) {
      t = Transpose(x)  first = Slice(t, zero, one, zero)  y = Add(t, first)
    }"""
    check(device, parse_model(graph, {"zero": [0], "one": [1]}), [{"x": random_array(160, 160)}])


@pytest.mark.parametrize("sizes", [(16, 8, 32), (8, 4, 12), (3, 5, 8), ("a", 8, "b")], ids=str)
@pytest.mark.parametrize("axis", [1, 2])
def test_a_concat_reads_the_part_that_holds_each_element(device, sizes, axis):
    def shape(size, others):
        return [others[0], size, others[1]] if axis == 1 else [*others, size]

    ports = ", ".join(f"float16[{', '.join(map(str, shape(s, [2, 8])))}] x{i}" for i, s in enumerate(sizes))
    graph = f"g ({ports}) => (float16[?, ?, ?] y) {{ c = Concat<axis = {axis}>(x0, x1, k, x2, x0)  y = Neg(c) }}"
    model = parse_model(graph, {"k": random_array(*shape(8, [2, 8]), dtype=np.float16)})
    runs = [
        {f"x{i}": random_array(*shape(dims.get(s, s), [2, 8]), dtype=np.float16) for i, s in enumerate(sizes)}
        for dims in [{"a": 8, "b": 16}, {"a": 0, "b": 3}, {"a": 5, "b": 0}]
    ]
    assert len(check(device, model, runs, 0, 0)) == 1


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("y = ReduceSum(p, one)", 1),
        ("s = ReduceMax(p, both)  y = Tanh(s)", 1),
        ("s = ReduceMean(p, one)  t = ReduceSum(x, one)  y = Add(s, t)", 1),
        ("y = ReduceMin(p, one)", 1),
        ("y = Softmax<axis = 1>(p)", 5),
        ("y = ReduceSum(p, zero)", 1),
    ],
)
def test_short_reductions_join_the_work_around_them(device, body, count):
    graph = f"g (float[n, 3, t, 2, 8] x) => (float[?, ?, ?, ?, ?] y) {{ p = Mul(x, x)  {body} }}"
    model = parse_model(graph, {"zero": [0], "one": [1], "both": [1, 3]})
    runs = [{"x": random_array(n, 3, t, 2, 8)} for n, t in [(2, 50), (3, 1), (1, 0)]]
    runs[1]["x"][0, 1, 0, 0, 0] = np.inf if count == 1 else 0
    layers = check(device, model, runs)
    assert len(layers) <= count


def test_a_weighted_sum_over_transposed_points_is_computed_in_the_order_of_memory(device):
    graph = """g (float[n, 300, 4, 3, 32] x, float[n, 1, 300, 12] w) => (float[n, 300, 32] y) {
      t = Transpose<perm = [0, 4, 1, 3, 2]>(x)  r = Reshape(t, merged)  p = Mul(r, w)
      s = ReduceSum<keepdims = 0>(p, last)  y = Transpose<perm = [0, 2, 1]>(s)
    }"""
    model = parse_model(graph, {"merged": [0, 0, 0, 12], "last": [-1]})
    runs = [{"x": random_array(n, 300, 4, 3, 32), "w": random_array(n, 1, 300, 12)} for n in (2, 1)]
    assert kernels(check(device, model, runs)) == ["elements"]


@pytest.mark.parametrize(("attributes", "count"), [("strides = [2, 2]", 1), ("pads = [1, 1, 0, 0]", 2)])
def test_work_before_a_pool_joins_it_unless_windows_overlap(device, attributes, count):
    graph = f"""g (float[n, h, w, 8] x) => (float[n, ?, ?, 8] y) {{
      e = Exp(x)  a = Transpose<perm = [0, 3, 1, 2]>(e)
      p = AveragePool<kernel_shape = [2, 2], {attributes}>(a)  y = Transpose<perm = [0, 2, 3, 1]>(p)
    }}"""
    runs = [{"x": random_array(2, 8, 6, 8)}, {"x": random_array(1, 5, 7, 8)}]
    assert len(check(device, parse_model(graph), runs)) == count


@pytest.mark.parametrize(
    "body",
    [
        "a = LayerNormalization(x, gain)  b = Reshape(a, merged)  y = Add(b, r)",
        "a = Softmax(x)  b = Reshape(a, merged)  y = Mul(b, r)",
        "b = Reshape(r, split)  a = LayerNormalization(b, gain)  c = Reshape(a, merged)  y = Add(c, r)",
        "a = ReduceSum(x, last)  b = Reshape(a, merged)  y = Tanh(b)",
    ],
)
def test_a_row_kernel_goes_on_past_a_reshape(device, body):
    graph = f"g (float[n, t, 3, 20] x, float[n, t, 60] r) => (float[n, t, ?] y) {{ {body} }}"
    model = parse_model(graph, {"gain": random_array(20), "merged": [0, 0, -1], "split": [0, 0, 3, 20], "last": [-1]})
    runs = [{"x": random_array(n, t, 3, 20), "r": random_array(n, t, 60)} for n, t in [(2, 9), (3, 50)]]
    assert kernels(check(device, model, runs)) == ["rows"]


def test_a_norm_that_is_spelled_out_over_space_stores_only_its_result(device):
    graph = """g (float[n, 30, 30, 16] x) => (float[n, 30, 30, 16] y) {
      mean = ReduceMean(x, space)  d = Sub(x, mean)  q = Mul(d, d)  v = ReduceMean(q, space)  s = Sqrt(v)  y = Div(d, s)
    }"""
    layers = check(device, parse_model(graph, {"space": [1, 2]}), [{"x": random_array(2, 30, 30, 16)}])
    assert ["30, 30" in layer.detail for layer in layers] == [False, False, True]


def test_what_is_gathered_for_a_half_product_is_stored_in_half(device):
    graph = """g (float[n, 8, t] x) => (float[n, 8, ?] y) {
      a = Conv(x, w)  b = Softplus(a)  c = Elu(b)  p = Pad<mode = "reflect">(c, pads)  y = Conv(p, w)
    }"""
    model = parse_model(graph, {"w": random_array(8, 8, 3), "pads": [0, 0, 2, 0, 0, 1]})
    inputs = {"x": random_array(2, 8, 40)}
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision="fp16", shapes={"x": (2, 8, 40)})
        assert relative_error(engine.run(inputs)["y"], oracle(model, inputs)["y"]) < 2e-3
        assert not any("-> float32" in layer.detail for layer in engine.layers[:-1])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("body", "formula"),
    [
        ("y = Sigmoid(x)", sigmoid),
        ("s = Sigmoid(x)  y = Mul(x, s)", lambda x: x * sigmoid(x)),
        ("y = Gelu(x)", lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2),
        ('y = Gelu<approximate = "tanh">(x)', lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    ],
)
def test_activations_are_right_to_the_last_place_for_every_half(device, body, formula):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with use_device(device) as name, np.errstate(all="ignore"):
        y = propfan.build(parse_model(f"g (float16[65536] x) => (float16[65536] y) {{ {body} }}"), device=name).run(
            {"x": x}
        )["y"]
        # Half a place for the rounding, and a tenth more.
        np.testing.assert_allclose(y.astype(np.float64), formula(x.astype(np.float64)), 1.1 * 2**-11, 1.1 * 2**-25)


def test_a_thread_takes_several_elements_of_a_large_tensor_of_odd_width(device):
    graph = """g (float16[n, s, 1021] x, float[s, 1] gain) => (float[n, s, 1021] y, bool[n, s, 1021] is_high) {
      wide = Cast<to = 1>(x)  y = Mul(wide, gain)  is_high = Greater(y, gain)
    }"""
    runs = [
        {"x": random_array(n, s, 1021, dtype=np.float16), "gain": random_array(s, 1)}
        for n, s in [(3, 377), (1, 1), (2, 3)]
    ]
    assert kernels(check(device, parse_model(graph), runs, 0, 0)) == ["elements"]


@pytest.mark.parametrize(
    ("left", "right"),
    [("n, 6, 9, 9", "n, 6, 9, 32"), ("n, 1, 16", "n, 16, 40"), ("n, 64, 9", "n, 9, 1"), ("n, 50, 4", "4, 4")],
)
def test_tiny_matrices_are_multiplied_inside_an_element_wise_kernel(device, left, right):
    graph = f"g (float[{left}] a, float[{right}] b) => (float[{', '.join('?' * (left.count(',') + 1))}] y)"
    model = parse_model(graph + "{ p = MatMul(a, b)  y = Tanh(p) }")
    runs = [
        {name: random_array(*map(int, sizes.replace("n", n).split(","))) for name, sizes in (("a", left), ("b", right))}
        for n in ("37", "2")
    ]
    assert kernels(check(device, model, runs)) == ["elements"]


@pytest.mark.parametrize("sizes", ["2, 24, 13, 11", "n, 24, h, w"])
def test_the_last_interpolation_of_a_few_classes_is_in_the_outputs_layout(device, sizes):
    graph = f"""g (float[{sizes}] x) => (float[?, 21, ?, ?] y) {{
      scores = Conv(x, w)  y = Resize<mode = "linear">(scores, , scales)
    }}"""
    model = parse_model(graph, {"w": random_array(21, 24, 1, 1), "scales": np.float32([1, 1, 8, 8])})
    shapes = [(2, 24, 13, 11), (1, 24, 5, 7)][: 1 + sizes.startswith("n")]
    layers = check(device, model, [{"x": random_array(*shape)} for shape in shapes])
    assert "Gather" in layers[-1].detail and " add] -> float32[" in layers[-1].detail


def test_assignments_to_alternate_columns_are_element_wise_work(device):
    graph = """g (float[n, 5, 4] a, float[n, 5, 4] b, float[n, 5, 8] x) => (float[n, 5, 8] y) {
      t = Transpose<perm = [2, 0, 1]>(x)  p = Transpose<perm = [2, 0, 1]>(a)  q = Transpose<perm = [2, 0, 1]>(b)
      u = ScatterND(t, even, p)  v = ScatterND(u, odd, q)  y = Transpose<perm = [1, 2, 0]>(v)
    }"""
    model = parse_model(graph, {"even": np.int64([[0], [2], [4], [-2]]), "odd": np.int64([[1], [3], [7], [0]])})
    runs = [{"a": random_array(n, 5, 4), "b": random_array(n, 5, 4), "x": random_array(n, 5, 8)} for n in (3, 1)]
    (layer,) = check(device, model, runs, 0, 0)
    assert "Transpose" not in layer.detail


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [("none", np.float16), ("add", np.float32), ("add", np.int64), ("min", np.int64), ("max", np.int64)],
)
@pytest.mark.parametrize("width", [1, 1001])
def test_updates_of_one_row_apply_in_order(device, reduction, dtype, width):
    kind = TYPES[dtype]
    graph = f"""g ({kind}[r, {width}] x, int64[n, 1] rows, {kind}[n, {width}] updates) => ({kind}[r, {width}] y) {{
      y = ScatterND<reduction = "{reduction}">(x, rows, updates)
    }}"""
    combine = {"none": lambda _, new: new, "add": np.add, "min": np.minimum, "max": np.maximum}[reduction]
    with use_device(device) as name:
        engine = propfan.build(parse_model(graph), device=name)
        for count in (777, 0, 1):
            x, updates = random_array(40, width, dtype=dtype), random_array(count, width, dtype=dtype)
            rows = np.random.default_rng(count).integers(-9, 20, (count, 1))
            rows[100:300] = 3
            expected = x.copy()
            for (row,), update in zip(rows, updates, strict=True):
                expected[row] = combine(expected[row], update)
            actual = engine.run({"x": x, "rows": rows, "updates": updates})["y"]
            # The host sums in float64.
            np.testing.assert_allclose(actual, expected, atol=1e-4 if dtype == np.float32 else 0)
        with pytest.raises(propfan.Error, match="out of range"):
            engine.run({"x": x, "rows": np.int64([[40]]), "updates": updates})


def test_an_activation_is_computed_inside_a_reflection(device):
    graph = """g (float[n, 8, t] x) => (float[n, 8, u] y) { a = Elu(x)  y = Pad<mode = "reflect">(a, pads) }"""
    runs = [{"x": random_array(n, 8, t)} for n, t in [(2, 301), (1, 7)]]
    layers = check(device, parse_model(graph, {"pads": np.int64([0, 0, 6, 0, 0, 1])}), runs)
    assert ["Gather" in layer.detail for layer in layers if "expm1" in layer.detail] == [True]


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("is_whole", [True, False])
def test_gather_elements_keeps_its_own_indices(device, axis, is_whole):
    sizes = ["a", "5", "c"]
    picks = [*sizes[:axis], "k", *sizes[axis + 1 :]] if is_whole else ["p", "3", "r"]
    graph = f"""g (float[c, 5, a] x, int64[{", ".join(picks)}] i) => (float[?, ?, ?] y) {{
      t = Transpose(x)  y = GatherElements<axis = {axis}>(t, i)
    }}"""
    runs = []
    for shape in [(7, 5, 9), (2, 5, 3)]:
        picked = [*shape[:axis], 11, *shape[axis + 1 :]] if is_whole else [2, 3, 2]
        indices = np.random.default_rng(axis).integers(-shape[axis], shape[axis], picked)
        runs.append({"x": random_array(*shape[::-1]), "i": indices})
    layers = check(device, parse_model(graph), runs, 0, 0)
    assert not is_whole or [layer.detail.split(" ->")[0] for layer in layers] == ["element[Transpose Gather]"]
    with use_device(device) as name:
        engine = propfan.build(parse_model(graph), device=name, shapes={key: x.shape for key, x in runs[0].items()})
        runs[0]["i"][0, 0, 0] = runs[0]["x"].shape[2 - axis]
        with pytest.raises(propfan.Error, match="out of range"):
            engine.run(runs[0])


def test_gather_elements_of_strings(device):
    model = parse_model("g (string[2, 3] x, int64[2, 2] i) => (string[2, 2] y) { y = GatherElements<axis = 1>(x, i) }")
    inputs = {"x": np.array([list("abc"), list("def")], object), "i": np.int64([[2, 0], [1, -1]])}
    with use_device(device) as name:
        assert propfan.build(model, device=name).run(inputs)["y"].tolist() == [["c", "a"], ["e", "f"]]


def test_a_transposed_scatter_into_zeros_may_have_no_updates(device):
    graph = """g (float[2, k, 3] u, int64[k, 1] rows) => (float[2, 3, 9] y) {
      p = Transpose<perm = [1, 0, 2]>(u)  z = ConstantOfShape(shape)  t = ScatterND(z, rows, p)
      y = Transpose<perm = [1, 2, 0]>(t)
    }"""
    runs = [{"u": random_array(2, k, 3), "rows": np.int64([[0], [-1], [3]])[:k]} for k in (3, 0)]
    check(device, parse_model(graph, {"shape": np.int64([9, 2, 3])}), runs, 0, 0)


@pytest.mark.parametrize(
    ("kernel", "options", "count"),
    [
        ([3, 3, 3], "pads = [1, 1, 1, 1, 1, 1]", 2),
        ([9, 5], "pads = [4, 0, 1, 2], dilations = [2, 1]", 2),
        ([5, 5], "pads = [2, 2, 2, 2]", 1),
        ([7, 7], "strides = [2, 2]", 1),
    ],
)
def test_a_large_maximum_is_taken_one_axis_after_another(device, kernel, options, count):
    axes = ", ".join("abc"[: len(kernel)])
    graph = f"""g (float[2, {axes}, 8] x) => (float[2, {axes.upper()}, 8] y) {{
      t = Transpose<perm = {[0, len(kernel) + 1, *range(1, len(kernel) + 1)]}>(x)
      p = MaxPool<kernel_shape = {kernel}, {options}>(t)
      y = Transpose<perm = {[0, *range(2, len(kernel) + 2), 1]}>(p)
    }}"""
    runs = [{"x": random_array(2, *sizes[: len(kernel)], 8) - 9} for sizes in ((20, 11, 4), (13, 7, 1))]
    assert len(check(device, parse_model(graph), runs, 0, 0)) == count


def test_an_interpolation_of_dynamic_sizes_stores_halves(device):
    graph = """g (float[1, 8, h, w] x) => (float[1, 8, a, b] y) {
      c = Conv(x, k)  r = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(c, , up)
      y = Conv(r, k)
    }"""
    model = parse_model(graph, {"k": random_array(8, 8, 1, 1), "up": np.float32([1, 1, 3, 2])})
    inputs = {"x": random_array(1, 8, 9, 14)}
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision="fp16", shapes={"x": inputs["x"].shape})
        assert relative_error(engine.run(inputs)["y"], oracle(model, inputs)["y"]) < 2e-3
    gathering = [layer.detail for layer in engine.layers if "Gather" in layer.detail]
    assert gathering and all("-> float16" in detail for detail in gathering)


@pytest.mark.parametrize("channels", [256, 20])
def test_the_mean_of_large_images(device, channels):
    shape = (5, 97, 19 * 256 // channels, channels)
    model = parse_model(
        f"g (float[n, h, w, {channels}] x) => (float[n, 1, 1, {channels}] y) {{ y = ReduceMean(x, axes) }}",
        {"axes": [1, 2]},
    )
    check(device, model, [{"x": random_array(*shape)}, {"x": random_array(1, 2, 3, channels)}])
