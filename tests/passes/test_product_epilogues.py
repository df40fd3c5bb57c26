"""The element-wise work after a product is part of its kernel, whatever that work is."""

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])

PRODUCT = "m = MatMul(x, w)  p = Add(m, bias)"
HALVES = PRODUCT + "  a, b = Split<axis = -1, num_outputs = 2>(p)"
# By name: the nodes, and the width of the result.
EPILOGUES = {
    "leaky": (PRODUCT + "  y = LeakyRelu<alpha = 0.2>(p)", 192),
    "mish": (PRODUCT + "  y = Mish(p)", 192),
    "sine": (PRODUCT + "  s = Sin(r)  y = Mul(p, s)", 192),
    "cosine": (PRODUCT + "  c = Cos(r)  y = Mul(p, c)", 192),
    "threshold": (PRODUCT + "  e = Exp(p)  c = Greater(r, small)  y = Where(c, e, p)", 192),
    "scaled residual": (PRODUCT + "  t = Tanh(p)  s = Mul(t, small)  y = Add(s, r)", 192),
    "scale after the activation": (PRODUCT + "  t = Relu(p)  s = Mul(t, bias)  y = Sub(s, small)", 192),
    "by image": (PRODUCT + "  s = Mul(p, each)  y = Add(s, r)", 192),
    "by row": (PRODUCT + "  y = Mul(p, weight)", 192),
    "swiglu": ("a = MatMul(x, w)  b = MatMul(x, v)  s = Sigmoid(a)  t = Mul(a, s)  y = Mul(t, b)", 192),
    "one bias of two": (PRODUCT + "  b = MatMul(x, v)  s = Relu(p)  t = Mul(s, s)  y = Mul(t, b)", 192),
    "halves": (HALVES + "  g = Sigmoid(b)  y = Mul(a, g)", 96),
    "one half": (HALVES + "  y = Tanh(b)", 96),
}


@pytest.fixture(autouse=True)
def check_every_tactic(monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_CHECK", "1")


def check(device, model, samples):
    """Tunes for the first sample, and returns the layers' kinds. Inputs and outputs have the kernels' type."""
    dtype, precision, bound = ("float32", "fp32", 1e-5) if device == "cpu" else ("float16", "fp16", 2e-3)
    samples = [{name: x.astype(dtype) for name, x in sample.items()} for sample in samples]
    io = dict.fromkeys([*samples[0], *(output.name for output in model.graph.output)], dtype)
    shapes = {name: x.shape for name, x in samples[0].items()}
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision=precision, shapes=shapes, io=io)
        for sample in samples:
            expected = oracle(model, {name: x.astype(np.float32) for name, x in sample.items()})
            for output, actual in engine.run(sample).items():
                assert relative_error(actual, expected[output]) < bound
        return [layer.kind for layer in engine.layers]


def check_rows(device, body, outputs, sizes):
    def shapes(n, s):
        return {"x": [n, s, 72], "r": [n, s, 192], "each": [n, 1, 192], "weight": [n, s, 1]}

    ports = ", ".join(f"float[{', '.join(map(str, shape))}] {name}" for name, shape in shapes("n", "s").items())
    constants = {name: random_array(72, 192) / 9 for name in "wv"}
    constants["v"] = constants["v"][::-1].copy()
    constants |= {"bias": random_array(192), "small": np.float32(0.25)}
    model = parse_model(f"g ({ports}) => ({outputs}) {{ {body} }}", constants)
    samples = [{name: random_array(*shape) for name, shape in shapes(*size).items()} for size in sizes]
    return check(device, model, samples)


@pytest.mark.parametrize("name", EPILOGUES)
def test_a_product_and_what_follows_are_one_kernel(device, name):
    body, width = EPILOGUES[name]
    # Large tiles for some, and small ones for the rest.
    tall = 6007 if device != "emulator" and len(name) % 2 == 0 else 37
    assert check_rows(device, body, f"float[n, s, {width}] y", [(3, tall), (1, 1), (2, 131)]) == ["MatMul"]


def test_tactics_that_round_to_different_sides_of_a_threshold_pass_the_tuners_check(device):
    body = PRODUCT + "  c = Greater(p, small)  y = Where(c, r, p)"
    model = parse_model(
        f"g (float[n, 72] x, float[n, 192] r) => (float[n, 192] y) {{ {body} }}",
        {"w": random_array(72, 192) / 9, "bias": random_array(192), "small": np.float32(0.25)},
    )
    inputs = {name: random_array(40000 if device == "cuda" else 9, width) for name, width in [("x", 72), ("r", 192)]}
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision="fp16", shapes={"x": inputs["x"].shape}, cache=False)
        assert np.mean(abs(engine.run(inputs)["y"] - oracle(model, inputs)["y"]) > 0.02) < 2e-3


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = LeakyRelu(p)", "float[n, s, 192] y, float[n, s, 192] p"),
        ("t = Transpose<perm = [1, 0, 2]>(p)  y = LeakyRelu(t)", "float[s, n, 192] y"),
        ("a, b, c = Split<axis = -1, num_outputs = 3>(p)  y = Mul(a, c)", "float[n, s, 64] y"),
        (
            "a, b = Split<axis = -1, num_outputs = 2>(p)  c = Concat<axis = -1>(b, a)  y = Mul(c, p)",
            "float[n, s, 192] y",
        ),
    ],
)
def test_work_that_needs_other_elements_stays_apart(device, body, outputs):
    assert "Fused" in check_rows(device, f"{PRODUCT}  {body}", outputs, [(3, 37), (1, 2)])


@pytest.mark.parametrize("gate", [False, True])
def test_convolutions_have_epilogues(device, gate):
    ending = "a, b = Split<axis = 1, num_outputs = 2>(p)  s = Sigmoid(a)  t = Tanh(b)  h = Mul(s, t)"
    body = f"""i = Transpose<perm = [0, 3, 1, 2]>(x)  p = Conv<pads = [1, 1, 1, 1]>(i, w, bias)
        {ending if gate else "h = LeakyRelu(p)"}  o = Add(h, i)  y = Transpose<perm = [0, 2, 3, 1]>(o)"""
    filters = 64 if gate else 32
    constants = {"w": random_array(filters, 32, 3, 3) / 17, "bias": random_array(filters)}
    model = parse_model(f"g (float[n, a, b, 32] x) => (float[n, a, b, 32] y) {{ {body} }}", constants)
    first = (3, 150, 131) if device != "emulator" else (1, 9, 7)
    assert check(device, model, [{"x": random_array(*size, 32)} for size in (first, (2, 1, 5))]) == ["Conv"]
