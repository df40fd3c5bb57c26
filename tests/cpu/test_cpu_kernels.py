"""Each CPU kernel against the reference device, at awkward sizes and on each instruction set that this machine has."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest

import propfan
from support import assert_close, make_model, node, node_model, parse_model, random_array, relative_error
from support.cpu_kernels import compare, compare_node, conv_model, kinds

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("depth", "columns", "activation"),
    [(2, 1, "Relu"), (3, 17, "Gelu"), (40, 64, "Relu"), (1100, 83, "Tanh"), (1100, 128, "Relu"), (9, 301, "HardSwish")],
)
def test_matmul_with_epilogue(depth, columns, activation, constant):
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "q"), node("Add", "q r", "s"), node(activation, "s", "y")]
    parameters = {"w": random_array(depth, columns) / math.sqrt(depth), "b": random_array(columns)}
    extra = {} if constant else parameters
    inputs = {"x": (np.float32, ["rows", depth]), "r": (np.float32, ["rows", columns])} | extra
    model = make_model(nodes, inputs, ["y"], parameters if constant else None)
    sizes = (1, 2, 3, 4, 5, 6, 7, 13, 271)
    runs = [{"x": random_array(rows, depth), "r": random_array(rows, columns)} | extra for rows in sizes]
    assert len(compare(model, *runs, tactic="direct", dims={"rows": 8}).layers) == 1


@pytest.mark.parametrize(
    ("rest", "result"),
    [
        ("y = LeakyRelu(p)", "float"),
        ("s = Mul(p, b)  y = Sub(r, s)", "float"),
        ("s = Sigmoid(each)  y = Mul(p, s)", "float"),
        ("s = Mul(p, by_row)  y = Where(keep, s, r)", "float"),
        ("s = Elu(p)  y = Cast<to = 10>(s)", "float16"),
    ],
)
@pytest.mark.parametrize("columns", [1, 83, 1700])
@pytest.mark.parametrize("constant", [True, False])
def test_matmul_with_the_rest_of_an_epilogue(rest, result, columns, constant):
    """With fewer bands of rows than threads, and with more."""
    weights = random_array(9, columns) if constant else random_array(2, 9, columns)
    ports = f"float[2, n, 9] x, float[2, n, {columns}] r, float[2, 1, {columns}] each, float[2, n, 1] by_row"
    ports += f", bool[2, n, {columns}] keep" + ("" if constant else f", float[2, 9, {columns}] w")
    model = parse_model(
        f"g ({ports}) => ({result}[2, n, {columns}] y) {{ m = MatMul(x, w)  p = Add(m, b)  {rest} }}",
        {"b": random_array(columns)} | ({"w": weights} if constant else {}),
    )
    runs = [
        {"x": random_array(2, n, 9), "r": random_array(2, n, columns), "keep": random_array(2, n, columns) > 0}
        | {"each": random_array(2, 1, columns), "by_row": random_array(2, n, 1)}
        | ({} if constant else {"w": weights})
        for n in (0, 1, 13, 431)
    ]
    engine = compare(model, *runs, dims={"n": (0, 8, 500)}, tolerance=2e-5 if result == "float" else 1e-3)
    assert kinds(engine)[-1] == "MatMul"


UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor HardSigmoid Log Mish Neg Reciprocal
    Round Selu Sign Sin Sinh Softplus Softsign Sqrt Tan ThresholdedRelu"""
BINARY = ["Div(p, r)", "Div(r, p)", "Pow(p, r)", "Pow(r, p)", "Mod<fmod = 1>(p, r)", "Min(r, p)", "PRelu(p, r)"]


@pytest.mark.parametrize("ending", [f"{name}(p)" for name in UNARY.split()] + BINARY)
def test_the_rest_of_an_epilogue_may_overwrite_its_operand(ending):
    """Some of these numbers are outside the range of a function's vector code."""
    numbers = np.float32([0, 0.5, 2, -100, 4e4, -3.25, 100, 0.75, -0.125, 90, 3])
    body = f"p = MatMul(x, w)  y = {ending}"
    ports, weights = "float[n, 44] x, float[n, 44] r", {"w": np.eye(44, dtype=np.float32)[::-1].copy()}
    model = parse_model(f"g ({ports}) => (float[n, 44] y) {{ {body} }}", weights)
    inputs = {"x": np.resize(numbers, (13, 44)), "r": np.resize(numbers[1:], (13, 44))}
    actual, expected = (propfan.build(model, device=device).run(inputs) for device in ("cpu", "reference"))
    assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def test_the_rest_of_an_epilogue_keeps_denormals_that_show():
    body = "p = MatMul(x, w)  l = Log(r)  y = Mul(p, l)"
    ports = "float[n, 9] x, float[n, 40] r"
    model = parse_model(f"g ({ports}) => (float[n, 40] y) {{ {body} }}", {"w": random_array(9, 40)})
    runs = [{"x": random_array(n, 9), "r": np.full((n, 40), 1e-41, np.float32)} for n in (1, 250, 2000)]
    assert kinds(compare(model, *runs, dims={"n": 8})) == ["MatMul"]


@pytest.mark.parametrize("activation", ["Relu", "Gelu"])
@pytest.mark.parametrize("columns", [7, 24, 64, 77, 136, 290])
def test_many_rows_by_small_weights(columns, activation):
    """Each tile of rows then goes through all columns."""
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "q"), node("Add", "q r", "s"), node(activation, "s", "y")]
    inputs = {"x": (np.float32, ["rows", 19]), "r": (np.float32, ["rows", columns])}
    model = make_model(nodes, inputs, ["y"], {"w": random_array(19, columns), "b": random_array(columns)})
    compare(model, *({"x": random_array(rows, 19), "r": random_array(rows, columns)} for rows in (95, 97, 1001)))


@pytest.mark.parametrize("half", [255, 301, 800, 1700])
def test_a_region_reads_parts_of_rows_beside_repeated_values(half):
    body = """a, b = Split<axis = -1, num_outputs = 2>(x)  p = Mul(a, each)  q = Sub(p, b)  y = Mul(q, bias)"""
    ports = f"float[3, n, {2 * half}] x, float[3, 1, 1] each"
    model = parse_model(f"g ({ports}) => (float[3, n, {half}] y) {{ {body} }}", {"bias": random_array(half)})
    runs = [{"x": random_array(3, n, 2 * half), "each": random_array(3, 1, 1)} for n in (1, 2, 29)]
    assert kinds(compare(model, *runs, dims={"n": 8})) == ["Fused"]


@pytest.mark.parametrize("columns", [32, 96, 4128])
def test_a_gate_is_one_product(columns):
    body = """m = MatMul(x, w)  a = Add(m, b)  n = MatMul(x, v)  u = Add(n, c)
        s = Sigmoid(a)  t = Mul(a, s)  y = Mul(t, u)"""
    weights = random_array(2, 20, columns)
    constants = {"w": weights[0], "v": weights[1], "b": weights[0, 0], "c": weights[1, 0]}
    model = parse_model(f"g (float[rows, 20] x) => (float[rows, {columns}] y) {{ {body} }}", constants)
    runs = [{"x": random_array(rows, 20)} for rows in (1, 13, 801)]
    engine = compare(model, *runs, dims={"rows": 8})
    assert kinds(engine) == ["MatMul"]
    assert_close(propfan.load(engine.to_bytes(), device="reference").run(runs[1]), engine.run(runs[1]), atol=1e-3)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 2, 7, 5), (3, 2, 5, 70)),
        ((3, 1, 7, 5), (1, 4, 5, 9)),
        ((5,), (2, 5, 3)),
        ((4, 0), (0, 3)),
        ((2, 9, 6), (6,)),
    ],
)
def test_batched_matmul(a, b):
    compare_node("MatMul", {"a": random_array(*a), "b": random_array(*b)})
    compare_node("MatMul", {"a": random_array(*a)}, {"b": random_array(*b)})


@pytest.mark.parametrize("left", [(0, 1, 2), (1, 0, 2), (0, 2, 1)])
@pytest.mark.parametrize("right", [(0, 2, 1), (1, 0, 2), (2, 1, 0)])
def test_matmul_of_transposed_operands(left, right):
    nodes = [
        node("Transpose", "a", "s", perm=left),
        node("Transpose", "b", "t", perm=right),
        node("MatMul", "s t", "y"),
    ]
    inputs = {"a": random_array(3, 11, 19).transpose(left).copy(), "b": random_array(3, 19, 70).transpose(right).copy()}
    compare(make_model(nodes, inputs, ["y"]), inputs)


@pytest.mark.parametrize(("weights", "group"), [((40, 32, 24, 3), 1), ((80, 16, 24, 3), 2)])
def test_long_integer_convolution(weights, group):
    x, w = (255 - random_array(*shape, dtype=np.uint8) for shape in ((1, 32, 40, 20), weights))
    engine = compare_node("ConvInteger", {"x": x}, {"w": w}, group=group)
    has_bytes = any(name in propfan.devices()[0].details for name in ("VNNI", "avx2"))
    assert {layer.tactic for layer in engine.layers if "Conv" in layer.detail} == {"int8" if has_bytes else "direct"}


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "groups", "key_size", "value_size", "mask"),
    [
        (1, 1, 1, 1, 1, 1, None),
        (77, 77, 4, 2, 16, 70, (2, 1, 77, 77)),
        (40, 131, 3, 3, 7, 5, (1, 3, 40, 131)),
        (1, 200, 6, 1, 64, 64, (1, 200)),
        (50, 9, 1, 1, 32, 32, None),
        (1, 200, 6, 2, 64, 80, (2, 6, 1, 200)),
        (4, 65, 2, 2, 7, 3, (1, 1, 4, 65)),
        (3, 128, 3, 1, 24, 130, None),
    ],
)
def test_attention(queries, keys, heads, groups, key_size, value_size, mask, causal):
    inputs = {
        "q": random_array(2, heads, queries, key_size),
        "k": random_array(2, groups, keys, key_size),
        "v": random_array(2, groups, keys, value_size),
    }
    if mask:
        inputs["mask"] = np.where(random_array(*mask) > 1, -np.inf, random_array(*mask)).astype(np.float32)
        inputs["mask"][..., 5:6, :] = -np.inf
    compare_node("Attention", inputs, tactic="blocked", opset=23, is_causal=causal)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e30])
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_skips_hidden_keys(hidden, causal):
    """A window, padding on either side, a gap, and a sequence that is all padding."""
    length = 203
    inputs = {name: random_array(5, 2, length, 24) for name in "qkv"}
    query, key = np.ogrid[:length, :length]
    seen = [abs(query - key) < 20, key >= 137, key < 70, (key < 9) | (key > 150), key < 0]
    seen = np.stack([np.broadcast_to(one, (1, length, length)) for one in seen])
    inputs["mask"] = np.where(seen, random_array(*seen.shape), hidden).astype(np.float32)
    compare_node("Attention", inputs, tactic="blocked", opset=23, is_causal=causal)


def test_a_large_score_makes_up_for_a_finite_mask():
    inputs = {"q": np.ones((1, 1, 40, 4), np.float32), "k": random_array(1, 1, 90, 4), "v": random_array(1, 1, 90, 4)}
    inputs["k"][0, 0, 80] = 1e10
    inputs["mask"] = np.where(np.arange(90) < 30, 0, -1e9).astype(np.float32)[None, None, None]
    engine = compare_node("Attention", inputs, tactic="blocked", opset=23)
    assert_close(engine.run(inputs)["y"], np.broadcast_to(inputs["v"][0, 0, 80], (1, 1, 40, 4)))


def masked_attention(mask, inputs):
    """`mask` makes m from i [query, 1], j [key] and the inputs."""
    text = f"""
        g (float[B, 2, Q, 4] q, float[B, 1, K, 4] k, float[B, 1, K, 4] v, int64[Q, 1] i, int64[K] j, {inputs})
            => (float[B, 2, Q, 4] y) <float zero = {{0}}, float low = {{-3e38}}, int64 reach = {{300}}> {{
            distance = Sub(i, j)
            {mask}
            y = Attention(q, k, v, m)
        }}"""
    return parse_model(text, opset=23)


COMPUTED_MASKS = {
    "a window and padding": (
        "far = Abs(distance)  near = Less(far, reach)  seen = And(near, real)  m = Where(seen, zero, low)",
        "bool[B, 1, 1, K] real",
        lambda batch, keys: {"real": (np.arange(keys) >= 400 * np.arange(batch)[:, None])[:, None, None]},
    ),
    "one for the whole batch": (
        "far = Cast <to = 1> (distance)  m = Mul(far, slope)",
        "float[1, 1, 1, 1] slope",
        lambda batch, keys: {"slope": np.full((1, 1, 1, 1), 0.01, np.float32)},
    ),
    "one for each head": (
        "far = Cast <to = 1> (distance)  m = Mul(far, slopes)",
        "float[B, 2, 1, 1] slopes",
        lambda batch, keys: {"slopes": random_array(batch, 2, 1, 1) / 100},
    ),
}


@pytest.mark.parametrize("kind", COMPUTED_MASKS)
def test_a_large_mask_is_computed_in_parts(kind):
    mask, ports, make_extras = COMPUTED_MASKS[kind]

    def inputs(batch, queries, keys):
        tensors = {"q": random_array(batch, 2, queries, 4)} | {name: random_array(batch, 1, keys, 4) for name in "kv"}
        return tensors | {"i": np.arange(queries)[:, None], "j": np.arange(keys)} | make_extras(batch, keys)

    sizes = [(2, 1, 90), (2, 70, 90), (2, 2101, 2003), (61, 250, 290)]
    engine = compare(masked_attention(mask, ports), *(inputs(*size) for size in sizes), tactic="blocked")
    shapes = {"q": (2, 2, 32768, 4), "k": (2, 1, 32768, 4), "v": (2, 1, 32768, 4), "i": (32768, 1), "j": (32768,)}
    shapes |= {name: values.shape for name, values in make_extras(2, 32768).items()}
    assert engine.scratch_bytes(shapes) < 100 << 20  # the mask has 4 GiB or more


@pytest.mark.parametrize("length", [1, 3, 16, 70, 5000])
def test_norms(length):
    x = {"x": random_array(9, length) + 10}
    scale, bias = random_array(length), random_array(length)
    compare_node("LayerNormalization", x, {"scale": scale, "bias": bias}, "rows")
    compare_node("RMSNormalization", x, {"scale": scale}, "rows", opset=23)


@pytest.mark.parametrize(("channels", "groups"), [(3, 3), (24, 1), (70, 7), (136, 136)])
def test_norms_over_space(channels, groups):
    body = f"""a = Transpose<perm = [0, 2, 1]>(x)  b = GroupNormalization<num_groups = {groups}>(a, gain, bias)
        y = Transpose<perm = [0, 2, 1]>(b)"""
    constants = {"gain": random_array(channels), "bias": random_array(channels)}
    model = parse_model(f"g (float[n, t, {channels}] x) => (float[n, t, {channels}] y) {{ {body} }}", constants)
    runs = [{"x": random_array(n, t, channels) + 10} for n, t in [(0, 5), (2, 0), (3, 7), (2, 1501), (1, 12007)]]
    compare(model, *runs, tactic="moments", dims={"n": (0, 1, 3), "t": (0, 100, 20000)})


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 1), 1), ((40, 77), 1), ((2, 5000), 1), ((3, 21, 37), 1), ((70, 2), 0)]
)
def test_softmax(op_type, shape, axis):
    x = random_array(*shape) * 30
    x.flat[[0, -1]] = -np.inf, np.nan
    compare_node(op_type, {"x": x}, tactic="rows", axis=axis)


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [0, 1, 2]])
def test_reduce(op_type, axes):
    x = random_array(3, 101, 277)
    compare_node(op_type, {"x": x}, {"axes": np.array(axes)}, "vectors")
    x[1, 50, 276] = np.nan
    compare_node(op_type, {"x": x}, {"axes": np.array(axes)})


@pytest.mark.parametrize("shape", [(1 << 21, 1), (1 << 20, 2)])
def test_long_sums_do_not_drift(shape):
    compare_node("ReduceSum", {"x": np.full(shape, 0.1, np.float32)}, {"axes": np.array([0])})


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 70, 13, 11), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((1, 3, 9, 8), {"kernel_shape": [2, 3], "dilations": [2, 2], "ceil_mode": 1, "strides": [3, 2]}),
        ((2, 17, 30), {"kernel_shape": [7], "pads": [3, 0]}),
        ((1, 5, 4, 5, 6), {"kernel_shape": [2, 3, 2], "pads": [1, 1, 0, 0, 1, 1]}),
    ],
)
def test_pooling(op_type, shape, attributes):
    compare_node(op_type, {"x": random_array(*shape)}, tactic="vectors", **attributes)


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float32, np.int64])
def test_movement(dtype):
    x = {"x": random_array(3, 70, 5, 67, dtype=dtype)}
    for permutation in [(0, 2, 3, 1), (3, 1, 0, 2), (1, 0, 2, 3), (0, 1, 3, 2)]:
        compare_node("Transpose", x, perm=permutation)
    bounds = {"starts": [60, 1], "ends": [2, 66], "axes": [1, 3], "steps": [-3, 2]}
    compare_node("Slice", x, {name: np.array(values) for name, values in bounds.items()})
    compare_node("Expand", {"x": random_array(3, 1, 5, 1, dtype=dtype)}, {"shape": np.array([3, 70, 5, 67])})
    for axis in range(4):
        parts = {"a": x["x"].take([2], axis), "b": x["x"].take([], axis)}
        compare_node("Concat", x | parts, axis=axis)
        compare_node("Gather", x | {"i": np.array([[2, -3], [0, -1]], np.int32 if axis % 2 else np.int64)}, axis=axis)
    for pads in [(0, 1, 0, 2, 1, 0, 0, 3), (2, 0, 0, 0, 0, 0, 0, 0), (0, 0, 1, 0, 0, 3, 0, 0)]:
        compare_node("Pad", {"x": x["x"][:, :9, :, :3].copy()}, {"pads": np.array(pads)})
        compare_node("Pad", x, {"pads": np.array(pads), "value": np.ones((), dtype)})


def test_region_that_rearranges_computed_values():
    model = parse_model(
        """g (float[6, 35, 40] x, float[35, 1] b, int32[40] n) => (float[42, 200] y) {
            shape = Constant<value_ints = [200, 42]>()
            even = Constant<value = int32 {2}>()
            rest = Mod(n, even)
            odd = Cast<to = 9>(rest)
            shifted = Add(x, b)
            chosen = Where(odd, shifted, x)
            turned = Transpose<perm = [2, 0, 1]>(chosen)
            merged = Reshape(turned, shape)
            back = Transpose(merged)
            y = Sin(back)
        }"""
    )
    compare(model, {"x": random_array(6, 35, 40), "b": random_array(35, 1), "n": random_array(40, dtype=np.int32)})


SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e30, -1e30, 88.7, 89, -87, -104, 0.5, 1.5, 2.5], np.float32)


@pytest.mark.parametrize(
    "op_type", ["Exp", "Erf", "Tanh", "Sigmoid", "Relu", "Floor", "Ceil", "Round", "Sqrt", "Abs", "Neg", "Log", "IsNaN"]
)
def test_functions_are_accurate_for_small_large_and_special_numbers(op_type):
    sizes = np.geomspace(1e-20, 80, 3001, dtype=np.float32)
    inputs = {"x": np.concatenate([sizes, -sizes, np.linspace(-8, 8, 4001, dtype=np.float32), SPECIAL])}
    model = node_model(op_type, inputs)
    actual, expected = (propfan.build(model, device=device).run(inputs) for device in ("cpu", "reference"))
    assert_close(actual, expected, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_accurate(approximate):
    inputs = {"x": np.concatenate([np.linspace(-20, 20, 8001, dtype=np.float32), np.float32([1e9, -1e9, np.nan])])}
    model = node_model("Gelu", inputs, approximate=approximate)
    actual, expected = (propfan.build(model, device=device).run(inputs) for device in ("cpu", "reference"))
    assert_close(actual, expected, rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("op_type", ["Min", "Max", "Less", "LessOrEqual", "Equal", "Sub"])
def test_binary_operations_on_special_numbers(op_type):
    compare_node(op_type, {"a": SPECIAL[:, None], "b": SPECIAL})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64])
def test_integers_wrap_between_fused_operations(dtype):
    limits = np.iinfo(dtype)
    inputs = {"a": np.array([limits.min, limits.max, 77, 0] * 200, dtype), "b": np.array([3], dtype)}
    compare(make_model([node("Mul", "a b", "p"), node("Div", "p b", "y")], inputs, ["y"]), inputs)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_casts_to_halves_round_exactly(dtype):
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
    ties = (every.view(np.uint32) + (1 << 12 if dtype == np.float16 else 1 << 15)).view(np.float32)
    inputs = {"x": np.concatenate([every, ties, random_array(999)])}
    model = make_model([node("Cast", "x", "h", to=to), node("Cast", "h", "y", to=1)], inputs, ["y"])
    with np.errstate(over="ignore", invalid="ignore"):
        expected = inputs["x"].astype(dtype).astype(np.float32)
        assert_close(propfan.build(model, device="cpu").run(inputs)["y"], expected, rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 2e-3), ("bf16", 2e-2)])
def test_half_precision_uses_the_fast_kernels(precision, limit):
    model, inputs = conv_model(random_array(1, 8, 9, 9), random_array(24, 8, 3, 3))
    engine = propfan.build(model, device="cpu", precision=precision)
    assert "direct" in [layer.tactic for layer in engine.layers]
    assert relative_error(engine.run(inputs)["y"], propfan.build(model, device="reference").run(inputs)["y"]) < limit


def random_bytes(*shape, dtype):
    """Over the whole range of the type."""
    return (random_array(*shape) * 1000).astype(np.int64).astype(dtype)


@pytest.mark.parametrize(("zero", "largest"), [(0, 128), (-128, 128), (-128, 90)])
@pytest.mark.parametrize(
    ("channels", "filters", "pads"),
    [(16, 21, [1, 0, 2, 1]), (224, 16, [1] * 4), (2048, 16, [0] * 4), (10, 37, [4] * 4), (56, 9, [0] * 4)],
)
def test_sums_of_the_largest_bytes_are_exact(channels, filters, pads, zero, largest):
    weights = random_bytes(filters, channels, 3, 3, dtype=np.int8)
    weights[0], weights[1] = -128, 127
    weights = weights.clip(-largest, largest - 1)
    weights[:, 0, 0, 0] = 1  # so that no other scale fits them
    nodes = [
        node("DequantizeLinear", "x half zero", "real"),
        node("DequantizeLinear", "w two", "weights"),
        node("Conv", "real weights", "y", pads=pads),
    ]
    x = random_bytes(2, channels, 12, 11, dtype=np.int8)
    x[0, :, :6], x[0, :, 6:] = -128, 127
    model = make_model(
        nodes, {"x": x}, ["y"], {"w": weights, "half": np.float32(0.5), "two": np.float32(2), "zero": np.int8(zero)}
    )
    engine = propfan.build(model, device="cpu", threads=3, workspace_bytes=10_000 if channels == 16 else None)
    if not any(layer.tactic.startswith("int8") for layer in engine.layers):
        pytest.skip("this instruction set multiplies bytes as floats")
    if channels == 224 and "VNNI" not in propfan.devices()[0].details:
        assert "int8 winograd" in [layer.tactic for layer in engine.layers]
    padded = np.pad(np.float64(x) - zero, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    expected = np.einsum("nchwij,fcij->nfhw", windows, np.float64(weights), optimize=True)
    # Taking the zero point off is one more rounding, which shows above 2^24.
    rounds = zero != 0 and channels > 56
    np.testing.assert_allclose(engine.run({"x": x})["y"], np.float32(expected), rtol=0, atol=64 if rounds else 0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("op_type", "weights"), [("Conv", (37, 10, 3, 3)), ("Conv", (80, 10, 1, 1)), ("MatMul", (11, 70))]
)
@pytest.mark.parametrize(
    ("residual", "activation", "requantise"),
    [(False, "Identity", True), (True, "Relu", True), (True, "Gelu", True), (False, "Relu", False)],
)
def test_quantised_layer(dtype, op_type, weights, residual, activation, requantise):
    is_conv = op_type == "Conv"
    columns = weights[0 if is_conv else 1]
    constants = {
        "w": random_bytes(*weights, dtype=np.int8),
        "w_scale": np.exp(random_array(columns)) / 1000,
        "bias": random_array(*((columns, 1, 1) if is_conv else (columns,))),
        "scale": np.float32(0.037),
        "zero": np.array(50 if dtype == np.uint8 else 0, dtype),
    }
    nodes = [
        node("DequantizeLinear", "x scale zero", "real"),
        node("DequantizeLinear", "r scale zero", "other"),
        node("DequantizeLinear", "w w_scale", "weights", axis=0 if is_conv else 1),
        node(op_type, "real weights", "product", **({"pads": [weights[2] // 2] * 4} if is_conv else {})),
        node("Add", "product bias", "biased"),
        node("Add", "biased other", "sum") if residual else node("Identity", "biased", "sum"),
        node(activation, "sum", "active"),
        node("QuantizeLinear", "active scale zero", "y") if requantise else node("Identity", "active", "y"),
    ]
    shape = (2, columns, 15, 11) if is_conv else (2, 10, 15, columns)
    inputs = {"x": random_bytes(2, 10, 15, 11, dtype=dtype), "r": random_bytes(*shape, dtype=dtype)}
    model = make_model(nodes, inputs, ["y"], constants)
    engine = propfan.build(model, device="cpu", threads=3)
    has_bytes = any(name in propfan.devices()[0].details for name in ("VNNI", "avx2"))
    assert ("int8" if has_bytes else "direct") in [each.tactic for each in engine.layers]
    actual, expected = engine.run(inputs)["y"], propfan.build(model, device="reference").run(inputs)["y"]
    if requantise:  # sums that differ in their last bit may round to neighbouring steps
        steps = np.abs(actual.astype(int) - expected)
        assert steps.max() <= 1 and steps.mean() < 0.002
    else:
        assert relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize("to", [onnx.TensorProto.UINT8, onnx.TensorProto.INT8])
def test_casts_to_bytes_truncate_and_wrap(to):
    compare_node("Cast", {"x": np.concatenate([SPECIAL, random_array(50) * 300, np.float32([3e9, -3e9])])}, to=to)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("zero", [0, 77])
def test_quantised_sum_is_exact(dtype, zero):
    nodes = [
        node("DequantizeLinear", "codes scale zero", "real"),
        node("Add", "real x", "sum"),
        node("QuantizeLinear", "sum scale zero", "y"),
    ]
    halves = np.round(random_array(2000) * 100) / 8
    inputs = {"x": np.concatenate([SPECIAL, halves]), "codes": random_bytes(2000 + len(SPECIAL), dtype=dtype)}
    compare(make_model(nodes, inputs, ["y"], {"scale": np.float32(0.25), "zero": np.array(zero, dtype)}), inputs)


@pytest.mark.parametrize("zeros", [(0, 0, 0), (-128, 31, -7)])
def test_a_sum_of_codes_rounds_after_each_step(zeros):
    body = """a = DequantizeLinear(x, s0, z0)  b = DequantizeLinear(r, s1, z1)  c = Add(a, b)
        y = QuantizeLinear(c, s2, z2)"""
    scales = np.float32([0.1, 0.3, 0.2])  # many sums are then nearly halfway between two codes
    constants = {f"s{i}": scales[i] for i in range(3)} | {f"z{i}": np.int8(zeros[i]) for i in range(3)}
    model = parse_model(f"g (int8[n] x, int8[n] r) => (int8[n] y) {{ {body} }}", constants)
    x, r = (codes.ravel()[3:].astype(np.int8) for codes in np.mgrid[-128:128, -128:128])
    total = (np.float32(x) - zeros[0]) * scales[0] + (np.float32(r) - zeros[1]) * scales[1]
    expected = (np.round(total / scales[2]) + zeros[2]).clip(-128, 127)
    np.testing.assert_array_equal(propfan.build(model, device="cpu").run({"x": x, "r": r})["y"], expected)
