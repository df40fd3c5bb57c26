"""What the rewrites fuse in exported models, and the traps that fusion and half precision set."""

import itertools
import math

import numpy as np
import pytest

import propfan
from support import ROOT, assert_close, check, oracle, parse_model, random_array, relative_error

FAST = pytest.mark.parametrize("device", ["cpu", "cuda"])
EXPORTS = pytest.mark.parametrize(
    ("exporter", "precision", "batch"), list(itertools.product(["dynamo", "torchscript"], ["fp32", "fp16"], [1, 8]))
)


def details(engine, *kinds):
    return [layer.detail.split(" -> ")[0] for layer in engine.layers if layer.kind in kinds]


def epilogues(engine, kind):
    return [detail.partition(" + ")[2] for detail in details(engine, kind)]


def exported(name, exporter, device, precision, batch):
    path = ROOT / f"tests/data/{name}.{exporter}.onnx"
    return propfan.build(path, device=device, precision=precision, dims={"batch": batch}, tuning="never")


@FAST
@EXPORTS
def test_a_bert_layer_is_seven_steps_at_most(device, exporter, precision, batch):
    engine = exported("tiny_bert", exporter, device, precision, batch)
    is_folded = device == "cuda" and precision == "fp16"  # the norm between its two halves
    last = "bias + Norm of residual" if is_folded else "bias + residual"
    assert epilogues(engine, "MatMul") == ["bias", "bias + residual", "bias + gelu", last]
    assert details(engine, "Attention") == ["Attention + mask"]
    kinds = [layer.kind for layer in engine.layers]
    steps = ["Norm" if kind == "Fused" else kind for kind in kinds[kinds.index("Attention") :]]
    expected = ["Attention", "MatMul", *([] if is_folded else ["Norm"]), "MatMul", "MatMul", "Norm"]
    assert steps[: len(expected)] == expected


@FAST
@EXPORTS
def test_a_resnet_has_nothing_between_its_convolutions(device, exporter, precision, batch):
    engine = exported("tiny_resnet", exporter, device, precision, batch)
    assert set(epilogues(engine, "Conv")) == {"bias", "bias + relu", "bias + residual + relu"}
    kinds = [layer.kind for layer in engine.layers]
    places = [place for place, kind in enumerate(kinds) if kind == "Conv"]
    assert set(kinds[places[1] : places[-1]]) == {"Conv"}


def test_a_layer_names_only_its_own_nodes():
    engine = exported("tiny_resnet", "torchscript", "cpu", "model", 1)
    for layer in engine.layers:
        if layer.kind == "Conv":
            assert sum(source.endswith("/Conv") for source in layer.sources) == 1, layer.sources


def test_intermediates_that_are_outputs_survive(device):
    model = parse_model(
        """g (float[N, 8] x) => (float[N, 8] product, float[N, 8] sum, float[N, 8] gate, float[N, 8] y) {
            product = MatMul(x, w)  sum = Add(product, b)  scaled = Mul(sum, k)
            gate = Sigmoid(scaled)  y = Mul(sum, gate)
        }""",
        {"w": random_array(8, 8), "b": random_array(8), "k": np.float32(1.702)},
    )
    check(model, {"x": random_array(3, 8)}, device)


@pytest.mark.parametrize("squared", ["centred", "product"], ids=["a LayerNorm", "not quite one"])
def test_squares_beyond_half_do_not_overflow(device, squared):
    model = parse_model(
        f"""g (float[N, 16] x) => (float[N, 16] y) {{
            product = MatMul(x, w)  mean = ReduceMean(product, last)  centred = Sub(product, mean)
            square = Pow({squared}, two)  variance = ReduceMean(square, last)  padded = Add(variance, epsilon)
            deviation = Sqrt(padded)  normal = Div(centred, deviation)  y = MatMul(normal, w)
        }}""",
        {"w": random_array(16, 16), "last": np.array([-1]), "two": np.float32(2), "epsilon": np.float32(1e-12)},
    )
    inputs = {"x": random_array(4, 16) * 500}
    result = propfan.build(model, device=device, precision="fp16").run(inputs)
    assert relative_error(result["y"], oracle(model, inputs)["y"]) < 5e-3


def test_an_epsilon_below_half_is_not_lost(device):
    model = parse_model(
        "g (float[N, 8] x) => (float[N, 8] y) { p = MatMul(x, w)  r = Relu(p)  s = Add(r, epsilon)  y = Log(s) }",
        {"w": np.eye(8, dtype=np.float32), "epsilon": np.float32(1e-12)},
    )
    check(model, {"x": np.float32([[-1, 0, 1, 2] * 2])}, device, precision="fp16")


def masked_attention(seen, fill, replace):
    masked = "Where(seen, scores, fill)" if replace else "Add(scores, mask)"
    return parse_model(
        f"""g (float[B, 2, S, 32] x, bool[B, 1, 1, S] kept) => (float[B, 2, S, 32] y) {{
            shape = Shape(x)  length = Gather(shape, two)  keys = Range(zero, length, one)
            queries = Unsqueeze(keys, last)  earlier = LessOrEqual(keys, queries)  seen = {seen}
            mask = Where(seen, nothing, fill)
            turned = Transpose <perm = [0, 1, 3, 2]> (x)  product = MatMul(x, turned)  scores = Div(product, root)
            masked = {masked}  raw = Softmax(masked)  empty = IsNaN(raw)  weights = Where(empty, nothing, raw)
            y = MatMul(weights, x)
        }}""",
        {name: np.int64(number) for number, name in enumerate(["zero", "one", "two"])}
        | {"last": np.array([-1]), "nothing": np.float32(0), "fill": np.float32(fill), "root": np.float32(32)},
    )


@pytest.mark.parametrize("precision", ["model", "fp16"])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    ("seen", "fill", "fused"),
    [
        ("Identity(kept)", np.finfo(np.float32).min, "Attention + mask"),
        ("Identity(kept)", -math.inf, "Attention + mask"),
        ("Identity(earlier)", -1e9, "Attention + causal"),
        ("And(earlier, kept)", -math.inf, "Attention + mask + causal"),
        ("And(earlier, kept)", np.finfo(np.float32).min, "Attention + mask"),
    ],
)
def test_masks_that_hide_whole_rows(device, seen, fill, fused, replace, precision):
    """The first sequence is padded on the left, and the second is all padding."""
    model = masked_attention(seen, fill, replace)
    inputs = {"x": random_array(3, 2, 5, 32), "kept": np.arange(5) >= np.reshape([2, 5, 0], (3, 1, 1, 1))}
    engine = check(model, inputs, device, atol=1e-2 if precision == "fp16" else 1e-5, precision=precision)
    if "And" in seen and "causal" not in fused:  # the kernel computes this mask itself
        fused += " + [less_equal bit_and select]" if device == "cpu" else " + [Iota less_equal bit_and select]"
    if device != "reference" and (device, precision) != ("cuda", "model"):
        assert details(engine, "Attention") == [fused]


def test_sizes_that_break_an_assumption_still_run(device):
    model = parse_model("g (float[N, 4] a, float[N, 4] b) => (float[?, 4] y) { y = Sub(a, b) }")
    engine = propfan.build(model, device=device, dims={"N": 8})
    for first, second in [(8, 8), (1, 1), (3, 1), (1, 3), (0, 1), (5, 5)]:
        a, b = random_array(first, 4), random_array(second, 4)
        assert_close(engine.run({"a": a, "b": b})["y"], a - b)


SPELLED_OUT = "t = Transpose<perm = [{}]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)"


@FAST
@pytest.mark.parametrize(
    ("leading", "body"),
    [
        ([1], SPELLED_OUT.format("0, 2, 1")),
        ([1, 1], SPELLED_OUT.format("0, 1, 3, 2")),
        ([2, 3], "y = Attention<is_causal = 1>(q, k, v)"),
    ],
)
def test_attention_needs_no_memory_for_each_pair_of_tokens(device, leading, body):
    port = f"float[{', '.join(map(str, leading))}, n, 16]"
    model = parse_model(f"g ({port} q, {port} k, {port} v) => ({port} y) {{ {body} }}", opset=23)
    engine = check(model, {name: random_array(*leading, 50, 16) for name in "qkv"}, device, threads=1)
    assert engine.scratch_bytes({name: [*leading, 32768, 16] for name in "qkv"}) < 128 << 20
    # A name is only a hint.
    inputs = {name: random_array(*leading, 7 if name == "q" else 12, 16) for name in "qkv"}
    assert_close(engine.run(inputs), oracle(model, inputs))


@FAST
@pytest.mark.parametrize(("rows", "stays"), [("Range(zero, n, one)", False), ("Range(last, minus, minus)", True)])
def test_a_scatter_to_every_row_in_order_is_its_updates(device, rows, stays):
    model = parse_model(
        f"""g (float[N, 3] x) => (float[N, 3] y) {{
            shape = Shape(x)  n = Gather(shape, zero)  last = Sub(n, one)  rows = {rows}  places = Unsqueeze(rows, axis)
            updates = Neg(x)  y = ScatterND(x, places, updates)
        }}""",
        {"zero": 0, "one": 1, "minus": -1, "axis": [1]},
    )
    assert bool(details(check(model, {"x": random_array(5, 3)}, device), "Scatter")) == stays


@pytest.mark.parametrize(
    ("left", "right", "axes", "products"),
    [
        (("n", 20, 1, 3, 16), ("n", 1, 17, 3, 16), [-1], 1),
        (("n", 18, 3, 1, 16), ("n", 18, 3, 21, 1), [1], 1),
        (("n", 4, 5, 1, 6, 4), (1, 1, 5, 16, 1, 4), [2, 5], 1),
        (("n", 20, 1, 16), ("n", 1, 3, 16), [-1], 0),  # too few columns
        (("n", 20, 1, 16), ("n", 1, 17, 16), [1, 3], 0),  # one operand alone has a summed axis
    ],
)
@pytest.mark.parametrize("keep", [0, 1])
def test_the_sum_of_a_broadcast_product_is_a_matmul(device, left, right, axes, products, keep):
    shapes = {"a": left, "b": right}
    ports = ", ".join(f"float[{', '.join(map(str, shape))}] {name}" for name, shape in shapes.items())
    body = f"terms = Mul(a, b)  y = ReduceSum<keepdims = {keep}>(terms, axes)"
    model = parse_model(f"g ({ports}) => (y) {{ {body} }}", {"axes": axes})
    engine = propfan.build(model, device=device)
    assert len(details(engine, "MatMul")) == products
    for n in (2, 1):
        inputs = {name: random_array(*(n if size == "n" else size for size in shape)) for name, shape in shapes.items()}
        assert relative_error(engine.run(inputs)["y"], oracle(model, inputs)["y"]) < 1e-5


def test_a_scaled_softmax_keeps_its_shift(device):
    """Without it, a row that is wholly masked would overflow."""
    graph = (
        "g (float[2, 4] x) => (float[2, 4] y) { m = ReduceMax(x, last)  d = Sub(x, m)  s = Mul(d, c)  y = Softmax(s) }"
    )
    x = random_array(2, 4)
    x[1] = np.finfo(np.float32).min
    check(parse_model(graph, {"last": [-1], "c": np.float32(32)}), {"x": x}, device)


@pytest.mark.parametrize("root", ["Pow(real, half)", "Sqrt(real)"])
def test_the_side_of_a_square_of_patches_is_known(root, device):
    graph = f"""g (float[n, 36] x) => (float[n, a, b] y) {{
      batch = Shape<end = 1>(x)  count = Shape<start = 1>(x)  real = Cast<to = 1>(count)  root = {root}
      side = Cast<to = 7>(root)  size = Concat<axis = 0>(batch, side, side)  r = Reshape(x, size)  y = Softmax(r)
    }}"""
    engine = check(
        parse_model(graph, {"half": np.float32(0.5)} if "half" in root else {}), {"x": random_array(2, 36)}, device
    )
    assert not details(engine, "ReadDims")


@FAST
def test_a_filter_that_is_expanded_over_channels_is_a_constant(device):
    graph = "g (float[1, 16, t] x) => (float[1, 16, u] y) { w = Expand(filter, size)  y = Conv<group = 16>(x, w) }"
    model = parse_model(graph, {"filter": random_array(1, 1, 12), "size": [16, 1, 12]})
    engine = check(model, {"x": random_array(1, 16, 50)}, device)
    assert not [layer for layer in engine.layers if layer.detail.endswith("[16, 12, 1]")]
