"""Generated kernels that visit the same elements are one, and rows that change places take no pass of their own."""

import numpy as np
import pytest

import propfan
from support import assert_close, oracle, parse_model, random_array, relative_error
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"])

CONSTANTS = {"zero": [0], "one": [1], "two": [2], "three": [3], "end": [2**62], "back": [-1], "flat": [0, -1]}


def check(device, ports, outputs, body, shapes, constants=None):
    """Builds for the first of the shapes, which all inputs have, and returns the layers that are not products."""
    results = ", ".join(f"float[{', '.join('?' * rank)}] {name}" for name, rank in outputs.items())
    constants = {name: value for name, value in (CONSTANTS | (constants or {})).items() if name in body}
    model = parse_model(f"g ({ports}) => ({results}) {{ {body} }}", constants)
    names = [port.name for port in model.graph.input]
    with use_device(device) as name:
        engine = propfan.build(model, device=name, shapes=dict.fromkeys(names, shapes[0]))
        for shape in shapes:
            inputs = {key: random_array(*shape) for key in names}
            assert_close(engine.run(inputs), oracle(model, inputs), 1e-4, 1e-4)
        return [layer for layer in engine.layers if layer.kind != "MatMul"]


@pytest.mark.parametrize(
    ("body", "rank", "count"),
    [
        ("a = Add(x, z)  b = Tanh(a)", 3, 1),
        ("a = Add(x, z)  r = Reshape(a, flat)  b = Tanh(r)", 2, 1),
        ("a = Exp(x)  b = Tanh(x)", 3, 1),
        ("s = Exp(x)  a = Mul(s, z)  b = Sub(z, s)", 3, 1),
        ("s = Exp(x)  r = Reshape(s, flat)  a = Mul(s, z)  b = Tanh(r)", 2, 1),
        ("a = Add(x, z)  b = LayerNormalization(a, gain)", 3, 1),
        ("a = Softmax(x)  b = Mul(a, z)", 3, 1),
        ("n = LayerNormalization(x, gain)  a = Add(n, z)  b = LayerNormalization(a, gain)", 3, 1),
        ("a = Add(x, z)  c = Transpose<perm = [0, 2, 1]>(a)  i = InstanceNormalization(c, gain, gain)"
         "  b = Transpose<perm = [0, 2, 1]>(i)", 3, 1),
        # Near misses: nothing in common, other places, other rows, and an operand that comes later.
        ("a = Exp(x)  b = Tanh(z)", 3, 2),
        ("a = Softmax(x)  r = Slice(a, back, least, one, back)  b = Mul(a, r)", 3, 2),
        ("a = Softmax(x)  r = Reshape(a, flat)  b = Softmax(r)", 2, 2),
        ("a = Exp(x)  p = CumSum(a, axis)  b = Div(p, a)", 3, 3),
        ("a = Exp(x)  b = ReduceSum(a, back)", 3, 2),
    ],
)  # fmt: skip
def test_regions_on_the_same_elements_are_one_kernel(device, body, rank, count):
    constants = {"gain": random_array(40), "axis": 1, "least": [-(2**62)]}
    ports = "float[n, t, 40] x, float[n, t, 40] z"
    layers = check(device, ports, {"a": 3, "b": rank}, body, [(2, 9, 40), (3, 1300, 40)], constants)
    assert len(layers) == count


def test_a_transpose_with_two_results_still_has_tiles(device):
    body = "a = Transpose<perm = [0, 2, 1]>(x)  b = Add(a, ramp)"
    layers = check(device, "float[n, 100, t] x", {"a": 3, "b": 3}, body, [(2, 100, 90)], {"ramp": random_array(100)})
    assert all(layer.tactic.endswith("tiles") for layer in layers)


def test_a_merged_kernel_reads_what_memory_would_hold(device):
    graph = "g (float16[n] x, float16[n] z) => (float16[n] a, float16[n] b) { a = Add(x, z)  b = Sub(a, x) }"
    x, z = random_array(999, dtype=np.float16) * 100, random_array(999, dtype=np.float16)
    with use_device(device) as name:
        engine = propfan.build(parse_model(graph), device=name)
        assert len(engine.layers) == 1
        assert_close(engine.run({"x": x, "z": z}), {"a": x + z, "b": (x + z) - x}, 0, 0)


@pytest.mark.parametrize("first", ["e = Exp(n)  y = Mul(e, e)", "y = Tanh(n)"])
def test_an_overflow_in_a_later_result_is_noticed(device, first, messages):
    graph = f"""g (float[n, 32] x) => (float[n, 32] y, float[n, 32] z) {{
      p = MatMul(x, up)  n = Softmax(p)  {first}  a = Mul(n, gain)  b = Mul(a, a)  c = Mul(b, n)  z = MatMul(c, down)
    }}"""
    constants = {"up": random_array(32, 32), "gain": np.full(32, 500, np.float32), "down": random_array(32, 32) / 50}
    model, inputs = parse_model(graph, constants), {"x": random_array(5, 32)}
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision="fp16")
        assert any(layer.detail.startswith("row") and layer.detail.count("float") == 2 for layer in engine.layers)
        assert relative_error(engine.run(inputs)["z"], oracle(model, inputs)["z"]) < 2e-2
    assert any("overflowed" in message for message in messages)


@pytest.mark.parametrize(("head", "is_roll"), [("zero, two", True), ("one, three", False)])
def test_shifted_windows_are_read_by_the_norm(device, head, is_roll):
    body = f"""n = LayerNormalization(x, gain)
      a = Slice(n, two, end, one)  b = Slice(n, {head}, one)  c = Concat<axis = 1>(a, b)
      d = Slice(c, three, end, two)  e = Slice(c, zero, three, two)  f = Concat<axis = 2>(d, e)
      s = Reshape(f, split)  t = Transpose<perm = [0, 1, 3, 2, 4, 5]>(s)  r = Reshape(t, windows)  y = MatMul(r, w)"""
    constants = {"gain": random_array(24), "w": random_array(24, 8), "split": [0, 2, 4, 3, 4, 24]}
    constants |= {"windows": [-1, 16, 24]}
    layers = check(device, "float[n, 8, 12, 24] x", {"y": 3}, body, [(2, 8, 12, 24), (1, 8, 12, 24)], constants)
    assert (len(layers) == 1) == is_roll


@pytest.mark.parametrize(("depth", "rotated", "axis"), [(128, 128, 3), (40, 40, 3), (48, 16, 3), (2, 2, 3), (16, 4, 2)])
def test_a_norm_of_each_head_and_a_rotary_embedding_are_one_kernel(device, depth, rotated, axis):
    """The last case turns across the heads, where one row's statistics do not serve."""
    turn = f"""n = LayerNormalization(x, gain)  p = Slice(n, zero, whole, axis)
      low = Slice(p, zero, half, axis)  high = Slice(p, half, whole, axis)  minus = Neg(high)
      t = Concat<axis = {axis}>(minus, low)  u = Mul(t, three_halves)  r = Sub(p, u)
      rest = Slice(n, whole, end, axis)  y = Concat<axis = {axis}>(r, rest)"""
    constants = {"gain": random_array(depth), "half": [rotated // 2], "whole": [rotated], "axis": [axis]}
    constants |= {"three_halves": np.float32(1.5)}
    shapes = [(2, 300, 4, depth), (1, 3, 4, depth)]
    layers = check(device, f"float[n, t, 4, {depth}] x", {"y": 4}, turn, shapes, constants)
    assert len(layers) == (1 if axis == 3 else 2)


def test_a_table_is_transposed_before_it_is_repeated(device):
    body = "c = Cos(x)  t = Transpose<perm = [0, 3, 1, 2]>(c)  y = Mul(t, heads)"
    layers = check(device, "float[1, 1, 64, t] x", {"y": 4}, body, [(1, 1, 64, 300)], {"heads": random_array(6, 64)})
    assert [layer.tactic.split()[-1] for layer in layers] == ["tiles", "elements"]


def test_indices_that_all_heads_share_are_not_stored_for_each(device):
    body = """first = Slice(x, zero, one, zero)  positive = Greater(first, nought)  table = Cast<to = 7>(positive)
      size = Shape(x)  all = Expand(table, size)  a = GatherElements<axis = 2>(x, all)  s = Softmax<axis = 2>(a)
      y = GatherElements<axis = 2>(s, all)"""
    layers = check(device, "float[n, t, k] x", {"y": 3}, body, [(6, 5, 9), (2, 3, 4)], {"nought": np.float32(0)})
    assert not any("int64[s0, s1" in layer.detail for layer in layers)


def test_independent_statistics_of_a_long_row(device):
    body = """low = ReduceMin(x, back)  high = ReduceMax(x, back)  d = Sub(x, low)  mean = ReduceMean(d, back)
      width = Sub(high, low)  range = Add(width, mean)  y = Div(d, range)"""
    assert len(check(device, "float[n, t] x", {"y": 2}, body, [(1100, 700), (3, 5000), (2, 2)])) == 1


def test_a_roll_of_a_dynamic_axis(device):
    body = "e = Exp(x)  a = Slice(e, three, end, one)  b = Slice(e, zero, three, one)  y = Concat<axis = 1>(a, b)"
    check(device, "float[n, t, 8] x", {"y": 3}, body, [(2, 9, 8), (1, 3, 8), (2, 2, 8), (1, 0, 8)])


def test_a_table_for_each_head_is_not_repeated_for_the_batch(device):
    body = """h = Reshape(x, heads)  t = Transpose<perm = [0, 2, 1, 3]>(h)  p = MatMul(t, table)
      y = Gather<axis = 3>(p, picks)"""
    constants = {"heads": [0, 0, 3, 24], "table": random_array(1, 3, 24, 16), "picks": [15, 0, 7]}
    assert len(check(device, "float[n, t, 72] x", {"y": 4}, body, [(2, 5, 72), (3, 1, 72)], constants)) == 1
