"""With no samples, reduced precision keeps wide what a later operator would magnify, and no more."""

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.precision import product_types

WIDTH = 24
NUMBERS = {"zero": 0, "one": 1, "two": 2, "tiny": 1e-10, "low": 1e-4, "high": 0.9999, "turn": 2 * np.pi, "big": 700}


def matrix(rows=WIDTH, columns=WIDTH, gain=1.0):
    return random_array(rows, columns) * np.float32(gain / rows**0.5)


def model_of(body, output="float", **constants):
    constants = {name: np.float32(number) for name, number in NUMBERS.items()} | constants
    constants |= {"first": np.int64(0), "last": np.int64([1])}
    return parse_model(f"g (float[n, {WIDTH}] x) => ({output}[a, b] y) {{ {body} }}", constants)


def error_in(precision, model, x, device, **options):
    engine = propfan.build(model, device=device, precision=precision, **options)
    return relative_error(engine.run({"x": x})["y"], oracle(model, {"x": x}, using="onnx")["y"])


@pytest.mark.parametrize(
    ("body", "gain"),
    [
        ("p = Softmax(h)  y = Log(p)", 8),
        ("p = Sigmoid(h)  y = Log(p)", 7),
        ("p = Sigmoid(h)  c = Clip(p, low, high)  q = Sub(one, c)  r = Div(c, q)  y = Log(r)", 6),
        ("t = Tanh(h)  c = Clip(t, low, high)  y = Atanh(c)", 4),
        ("p = Softmax(h)  y = Div(one, p)", 5),
        ("s = Mul(h, big)  y = Sin(s)", 1),
        ("s = Mul(h, big)  y = Mod<fmod = 1>(s, one)", 1),
        ("a = Abs(h)  s = CumSum(a, first)  r = Mul(s, turn)  y = Cos(r)", 1),
    ],
)
def test_a_reader_that_magnifies_rounding_gets_float32(device, body, gain):
    model = model_of(f"h = MatMul(x, w)  {body}", w=matrix(gain=gain))
    assert error_in("fp16", model, random_array(400, WIDTH), device) < 2e-2


def test_an_index_that_a_product_predicts(device):
    body = "h = MatMul(x, w)  a = Abs(h)  s = Mul(a, big)  i = Cast<to = 7>(s)  y = Gather(table, i)"
    model, x = model_of(body, w=matrix(), table=random_array(8000)), random_array(50, WIDTH)
    result = propfan.build(model, device=device, precision="fp16").run({"x": x})["y"]
    assert np.mean(result == oracle(model, {"x": x})["y"]) > 0.99


def test_a_distance_by_its_expansion(device):
    points = random_array(WIDTH, 40) + 10
    body = """s = ReduceSumSquare(x, last)  p = MatMul(x, points)  d = Mul(p, two)  e = Sub(s, d)  f = Add(e, norms)
              m = Max(f, zero)  r = Sqrt(m)  y = ReduceMin(r, last)"""
    model = model_of(body, points=points, norms=(points**2).sum(0))
    assert error_in("fp16", model, points.T + random_array(40, WIDTH) / 10, device) < 2e-2


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8"])
def test_a_filter_bank_before_a_logarithm(device, precision):
    body = "p = Mul(x, x)  m = MatMul(p, bank)  c = Max(m, tiny)  l = Log(c)  y = MatMul(l, w)"
    bank = (np.eye(WIDTH) + np.eye(WIDTH, k=1)).astype(np.float32)
    model = model_of(body, bank=bank, w=matrix())
    x = random_array(64, WIDTH) * np.logspace(0, -4.5, WIDTH, dtype=np.float32)
    samples = {} if precision == "fp16" else {"samples": [{"x": x}]}
    assert error_in(precision, model, x, device, **samples) < (2e-3 if precision == "fp16" else 0.1)


def test_a_reader_inside_a_branch(device):
    branches = (
        "then_branch = t () => (float[a, b] u) { u = Log(p) }, else_branch = e () => (float[a, b] v) { v = Neg(p) }"
    )
    body = f"h = MatMul(x, w)  p = Softmax(h)  m = ReduceMax(x)  c = Greater(m, zero)  y = If(c) <{branches}>"
    assert error_in("fp16", model_of(body, w=matrix(gain=8)), random_array(50, WIDTH), device) < 1e-2


def test_only_the_last_layers_before_such_a_reader_are_wide():
    size = 1024
    constants = {name: matrix(size, size) for name in ("u", "v")} | {"w": matrix(size, 10)}
    body = "[first] a = MatMul(x, u)  b = Relu(a)  [second] c = MatMul(b, v)  d = Relu(c)  [head] e = MatMul(d, w)"
    model = parse_model(
        f"g (float[n, {size}] x) => (float[n, 10] y) {{ {body}  p = Softmax(e)  y = Log(p) }}", constants
    )
    types = product_types(propfan.build(model, device="none", precision="fp16"))
    assert (types["first"], types["second"]) == ("float16", "float16")


def test_a_file_in_float16_keeps_what_its_author_left_in_float32(device):
    body = """n = Cast<to = 10>(x)  [narrow] h = MatMul(n, u)  b = Cast<to = 1>(h)  [wide] y = MatMul(b, w)"""
    model = model_of(body, u=matrix().astype(np.float16), w=matrix(gain=1e5) / 2)
    assert product_types(propfan.build(model, device="none", precision="fp16")) == {
        "narrow": "float16",
        "wide": "float32",
    }
    assert error_in("fp16", model, random_array(8, WIDTH), device) < 2e-3


def test_an_input_in_odd_units(device):
    """One feature is in millions, and its weights make up for that."""
    w, x = matrix(), random_array(30, WIDTH)
    w[3] *= 1e-7
    x[:, 3] *= 1e7
    assert error_in("fp16", model_of("y = MatMul(x, w)", w=w), x, device) < 2e-3


LEVEL = 2000


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, w)  y = Add(h, offset)",
        "h = MatMul(x, means)  y = Sub(x, h)",
        "h = MatMul(x, identity)  c = Less(h, level)  y = Cast<to = 1>(c)",
        "u = Unsqueeze(x, last)  c = Conv(u, slope)  y = Squeeze(c, last)",
    ],
    ids=["bias", "trend", "threshold", "difference"],
)
def test_raw_data_whose_level_the_first_layer_takes_away(device, body):
    w, identity = matrix(), np.eye(WIDTH, dtype=np.float32)
    constants = {"w": w, "offset": -LEVEL * w.sum(0), "identity": identity, "level": np.float32(LEVEL)}
    model = model_of(body, means=np.full_like(w, 1 / WIDTH), slope=np.float32([[[1, -2, 1]]]), **constants)
    assert error_in("fp16", model, LEVEL + random_array(50, WIDTH), device) < 5e-3


@pytest.mark.parametrize("second", ["x", "v"])
def test_a_covariance_by_its_moments(device, second):
    body = f"""v = Add(x, x)  p = Mul(x, {second})  e = MatMul(p, means)  a = MatMul(x, means)
               b = MatMul({second}, means)  q = Mul(a, b)  y = Sub(e, q)"""
    model = model_of(body, means=np.full((WIDTH, 2), 1 / WIDTH, np.float32))
    assert error_in("fp16", model, 30 + random_array(50, WIDTH), device) < 2e-3


@pytest.mark.parametrize("reader", ["y = Sqrt(m)", "y = Pow(m, third)", "y = Mul(m, big)"])
def test_a_filter_bank_over_a_quiet_spectrum(device, reader):
    model = model_of(f"p = Mul(x, x)  m = MatMul(p, bank)  {reader}", bank=abs(matrix()), third=np.float32(1 / 3))
    assert error_in("fp16", model, random_array(50, WIDTH) * 1e-4, device) < 2e-3


@pytest.mark.parametrize("body", ["y = MatMul(h, faint)", "y = Mul(h, units)"])
def test_results_in_tiny_units(device, body):
    model = model_of(f"h = MatMul(x, w)  {body}", w=matrix(), faint=matrix(gain=1e-7), units=random_array(WIDTH) * 1e-7)
    assert error_in("fp16", model, random_array(50, WIDTH), device) < 2e-3


def test_a_linear_recurrence(device):
    angle = 0.01
    turn = np.kron(np.eye(WIDTH // 2), [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    body = f"""y = Loop(steps, , x) <body = b (int64 i, bool c, float[n, {WIDTH}] s) => (bool d, float[n, {WIDTH}] t) {{
        d = Identity(c)  t = MatMul(s, turn) }}>"""
    model, x = model_of(body, steps=np.int64(2000), turn=turn.astype(np.float32)), random_array(2, WIDTH)
    result = propfan.build(model, device=device, precision="fp16").run({"x": x})["y"]
    assert relative_error(result, x @ np.linalg.matrix_power(turn, 2000)) < 2e-3


def test_a_reader_at_the_end_of_a_residual_stream_leaves_its_start_narrow():
    blocks = "".join(f"[block{i}] p{i} = MatMul(s{i}, w)  s{i + 1} = Add(s{i}, p{i})  " for i in range(8))
    model = model_of(f"s0 = Tanh(x)  {blocks}  y = Div(one, s8)", w=matrix())
    types = list(product_types(propfan.build(model, device="none", precision="fp16")).values())
    assert types[:5] == ["float16"] * 5 and types[-1] == "float32"


@pytest.mark.parametrize("probability", ["Sigmoid", "Softmax"])
def test_one_less_a_probability_near_one(device, probability):
    body = f"h = MatMul(x, w)  s = Add(h, lead)  p = {probability}(s)  q = Sub(one, p)  y = Gather<axis = 1>(q, last)"
    model = model_of(body, w=matrix(gain=0.3), lead=np.float32(np.arange(WIDTH) == 1) * 9.5)
    assert error_in("fp16", model, random_array(50, WIDTH), device) < 2e-2


def test_a_table_of_large_terms_keeps_its_fractions(device):
    table = np.arange(1, 9, dtype=np.float32)[:, None] * 100 + random_array(8, WIDTH)
    model = model_of(
        "t = Tanh(x)  a = MatMul(t, w)  h = MatMul(a, w)  s = Add(h, table)  y = Softmax(s)", w=matrix(), table=table
    )
    assert error_in("fp16", model, random_array(8, WIDTH), device) < 5e-3


def test_tiny_weights_on_a_residual_branch_and_tiny_terms_stay_narrow():
    """As a vision transformer's LayerScale and class token are before training."""
    body = """h = MatMul(x, w)  s = Add(h, token)  t = Tanh(s)  b = MatMul(t, faint)  g = Gelu(s)  c = Mul(g, units)
              r = Add(s, b)  u = Add(r, c)  y = MatMul(u, w)"""
    faint = {"faint": matrix(gain=1e-7), "token": random_array(WIDTH) * 1e-6, "units": random_array(WIDTH) * 1e-6}
    layers = propfan.build(model_of(body, w=matrix(), **faint), device="none", precision="fp16").layers
    assert ["float32" in layer.detail for layer in layers].count(True) == 1  # the output
