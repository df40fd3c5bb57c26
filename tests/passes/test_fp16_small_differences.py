"""With no samples, FP16 keeps the digits that are left when a level, a scale or a close value is taken away."""

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, relative_error
from support.precision import product_types

WIDTH = 24
ROWS = f"float[n, {WIDTH}] x"
NUMBERS = {"one": 1, "two": 2, "minus_tenth": -0.1, "step": 1e-3, "thousand": 1000}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def matrix(seed, rows=WIDTH, columns=WIDTH):
    return normal(seed, rows, columns) / np.float32(rows**0.5)


def model_of(body, ports=ROWS, **constants):
    """The body can use `h`, the result of a layer, if the input is ROWS."""
    known = {name: np.float32(number) for name, number in NUMBERS.items()} | {"last": np.int64([-1])}
    known |= {name: matrix(seed) for seed, name in enumerate("uvw")}
    layer = "z = MatMul(x, u)  h = Tanh(z)  " if ROWS in ports else ""
    return parse_model(f"g ({ports}) => (float[] y) {{ {layer}{body} }}", known | constants)


def error_of(model, device, using="onnxruntime", **inputs):
    engine = propfan.build(model, device=device, precision="fp16")
    inputs = inputs or {"x": normal(9, 60, WIDTH)}
    return relative_error(engine.run(inputs)["y"], oracle(model, inputs, using=using)["y"])


def types_of(model):
    return product_types(propfan.build(model, device="none", precision="fp16"))


@pytest.mark.parametrize(
    ("reader", "bias"),
    [
        ("y = Softmax(s)", normal(3, WIDTH) - 300),
        ("y = Softmax(s)", np.arange(WIDTH, dtype=np.float32) * 0.7 + 900),
        ("y = LayerNormalization(s, ones)", normal(3, WIDTH) + 300),
        ("r = Relu(s)  y = Sub(r, bias)", normal(3, WIDTH) + 300),
    ],
    ids=["logits", "ALiBi", "norm", "shift"],
)
def test_a_large_bias_is_added_in_float32_and_its_product_stays_narrow(device, reader, bias):
    body = f"[layer] p = MatMul(h, w)  s = Add(p, bias)  {reader}"
    model = model_of(body, bias=bias, ones=np.ones(WIDTH, np.float32))
    assert error_of(model, device) < 2e-3
    assert types_of(model)["layer"] == "float16"


def test_a_batch_norm_of_a_tiny_variance(device):
    body = "p = MatMul(h, faint)  s = Add(p, one)  r = Relu(s)  g = Mul(r, thousand)  y = Sub(g, thousand)"
    assert error_of(model_of(body, faint=matrix(3) / 1000), device) < 2e-3


SPELLED_OUT = "t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, e)"


def attention(ending, key_bias):
    """The keys are turned by their positions, as by a rotary embedding, so their bias does not cancel."""
    body = f"""a = Unsqueeze(h, axes)  b = MatMul(a, v)  q = Add(b, query_bias)  c = MatMul(a, w)  d = Add(c, key_bias)
               k = Mul(d, cosines)  e = MatMul(a, u)  {ending}"""
    cosines = np.cos(np.arange(60, dtype=np.float32) / 1000)[:, None]
    constants = {"query_bias": normal(4, WIDTH), "key_bias": normal(5, WIDTH) * key_bias, "cosines": cosines}
    model = model_of(body, axes=np.int64([0, 1]), **constants)
    model.opset_import[0].version, model.ir_version = 23, 11
    return model


@pytest.mark.parametrize("ending", [SPELLED_OUT, "y = Attention<scale = 1.0>(q, k, e)"], ids=["products", "operator"])
@pytest.mark.parametrize(("key_bias", "is_wide"), [(100, True), (1, False)])
def test_attention_is_wide_only_if_its_keys_have_a_large_bias(device, ending, key_bias, is_wide):
    model = attention(ending, key_bias)
    assert error_of(model, device) < 5e-3
    layers = propfan.build(model, device=device, precision="fp16").layers
    assert device == "reference" or [layer.kind for layer in layers].count("Attention") == 1
    layers = propfan.build(model, device="none", precision="fp16").layers
    assert any("-> float32" in layer.detail for layer in layers if layer.kind in ("MatMul", "Attention")) == is_wide


def test_a_running_sum_as_a_product(device):
    body = """p = MatMul(h, spread)  d = Add(p, five)  c = MatMul(d, triangle)  s = Sub(c, frames)  q = Mul(s, s)
              g = Mul(q, minus_tenth)  y = Softmax(g)"""
    constants = {"spread": matrix(3, columns=520) / 10, "triangle": np.triu(np.ones((520, 520), np.float32))}
    model = model_of(body, five=np.float32(5), frames=np.float32(2222), **constants)
    assert error_of(model, device) < 2e-2


def test_one_less_a_cosine(device):
    body = """a = MatMul(h, w)  l = ReduceL2(a, last)  e = Div(a, l)  t = Transpose(e)  c = MatMul(e, t)
              y = Sub(one, c)"""
    assert error_of(model_of(body), device, x=normal(1, WIDTH) + normal(2, 60, WIDTH) / 25) < 2e-2


def test_a_state_less_its_start(device):
    steps = "".join(f"p{i} = MatMul(s{i}, faint)  s{i + 1} = Add(s{i}, p{i})  " for i in range(10))
    model = model_of(f"s0 = MatMul(h, w)  {steps}  y = Sub(s10, s0)", faint=matrix(3) / 2000)
    assert error_of(model, device) < 2e-3


def test_a_finite_difference_is_wide_from_where_its_sides_part(device):
    def side(s, op):
        return f"{s}0 = {op}(c, step)  {s}1 = MatMul({s}0, v)  {s}2 = Tanh({s}1)  {s} = MatMul({s}2, w)"

    model = model_of(f"[common] c = MatMul(h, w)  {side('a', 'Add')}  {side('b', 'Sub')}  y = Sub(a, b)")
    assert error_of(model, device) < 5e-3
    assert types_of(model)["common"] == "float16"


def test_the_slope_of_a_predicted_field(device):
    body = """p = MatMul(h, smooth)  a = Slice(p, second, end, last)  b = Slice(p, first, last, last)  y = Sub(a, b)"""
    places = {"first": np.int64([0]), "second": np.int64([1]), "end": np.int64([WIDTH])}
    assert error_of(model_of(body, smooth=matrix(3, columns=1) + matrix(4) / 300, **places), device) < 2e-3


def test_what_a_projection_leaves_of_raw_data(device):
    basis = np.linalg.qr(normal(3, WIDTH, 6))[0]
    model = model_of("a = MatMul(x, down)  b = MatMul(a, up)  y = Sub(b, x)", down=basis, up=basis.T.copy())
    assert error_of(model, device, x=normal(4, 60, 6) @ basis.T + normal(5, 60, WIDTH) / 500) < 2e-3


def test_a_transform_of_coordinates(device):
    points = np.c_[normal(1, 50, 2) + 1650, np.ones(50)].astype(np.float32)
    pose = np.float32([[0.8, -0.6], [0.6, 0.8], [-2310, -330]])
    model = model_of("y = MatMul(x, pose)", "float[n, 3] x, float[3, 2] pose")
    assert error_of(model, device, x=points, pose=pose) < 2e-3


def test_a_distance_whose_squares_are_a_product(device):
    points = normal(1, WIDTH, 30) + 20
    body = """s = Einsum<equation = "ij,ij->i">(x, x)  c = Unsqueeze(s, last)  p = MatMul(x, points)  d = Mul(p, two)
              e = Sub(c, d)  y = Add(e, norms)"""
    model = model_of(body, points=points, norms=(points**2).sum(0))
    assert error_of(model, device, x=normal(2, 60, WIDTH) + 20) < 2e-3


@pytest.mark.parametrize(
    "reader", ["a = Abs(p)  m = ReduceMax(a)  y = Div(p, m)", "y = LayerNormalization<epsilon = 1e-20>(p, ones)"]
)
def test_faint_data_whose_scale_is_divided_out(device, reader):
    model = model_of(f"p = MatMul(x, w)  {reader}", ones=np.ones(WIDTH, np.float32))
    assert error_of(model, device, x=normal(1, 60, WIDTH) * 3e-7) < 2e-3


def test_linear_attention_with_exponential_features(device):
    body = """p = MatMul(h, w)  s = Sub(p, twenty)  k = Exp(s)  t = Transpose(k)  m = MatMul(t, h)  a = MatMul(k, m)
              c = ReduceSum(t, last)  b = MatMul(k, c)  y = Div(a, b)"""
    assert error_of(model_of(body, twenty=np.float32(20)), device) < 5e-3


def test_an_output_of_tiny_probabilities(device):
    model = model_of("p = MatMul(h, w)  s = Sub(p, rare)  y = Sigmoid(s)", rare=np.float32(17))
    assert error_of(model, device, using="onnx") < 1e-2  # ONNX Runtime's own Sigmoid is too coarse


@pytest.mark.parametrize(("space", "pads"), [((4000,), [0, 0]), ((40000,), [1, 1]), ((20, 21), [0] * 4)], ids=str)
def test_a_signal_is_centred_before_a_convolution_and_an_instance_norm(device, space, pads):
    body = f"[first] c = Conv<pads = {pads}>(x, taps, bias)  y = InstanceNormalization(c, gain, bias)"
    constants = {"taps": normal(1, 8, 2, *[3] * len(space)), "bias": normal(2, 8), "gain": normal(3, 8)}
    model = model_of(body, f"float[n, 2, {', '.join('ab'[: len(space)])}] x", **constants)
    assert error_of(model, device, x=normal(4, 2, 2, *space) + 1013) < 2e-3
    assert types_of(model) == {"first": "float16"}


@pytest.mark.parametrize(
    "body",
    [
        "a = MatMul(h, w)  m = ReduceMean(a, last)  y = Sub(a, m)",
        "a = MatMul(h, w)  b = MatMul(h, v)  y = Sub(a, b)",
        "p = MatMul(h, w)  a, b = Split<axis = 1, num_outputs = 2>(p)  y = Sub(a, b)",
        "a = MatMul(h, w)  y = Sub(x, a)",
        "a = MatMul(h, w)  t = Transpose(a)  s = MatMul(a, t)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, h)",
        "a = MatMul(x, w)  q = Mul(a, a)  m = ReduceMean(q, last)  e = Add(m, step)  r = Sqrt(e)  y = Div(a, r)",
    ],
    ids=["mean", "branches", "halves", "denoiser", "mask", "epsilon"],
)
def test_ordinary_differences_and_quotients_stay_narrow(body):
    mask = np.triu(np.full((60, 60), -100, np.float32), 1)
    assert set(types_of(model_of(body, mask=mask)).values()) == {"float16"}
