"""Each kind of GPU kernel notices that it rounds a finite value to an infinity, wherever in its result that is."""

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.emulator import use_device
from support.generations import OWN_PRODUCT

MATRIX, IMAGE = (301, 72), (2, 24, 19, 21)
DENSE = "h = MatMul(x, w)"
# By name: the shapes of x and w, and the nodes that lead to h.
LAYERS = {
    "dense": (MATRIX, (72, 200), DENSE),
    "ragged": (MATRIX, (72, 77), DENSE),
    "relu": (MATRIX, (72, 200), "p = MatMul(x, w)  h = Relu(p)"),
    "epilogue": (MATRIX, (72, 200), "p = MatMul(x, w)  h = LeakyRelu(p)"),
    "element": (
        MATRIX,
        (72, 200),
        "p = MatMul(x, w)  t = Transpose(p)  s = Add(p, p)  u = Transpose(s)  h = Add(t, u)",
    ),
    "conv": (IMAGE, (40, 24, 3, 3), "h = Conv(x, w)"),
    "depthwise": (IMAGE, (24, 1, 3, 3), "h = Conv<group = 24>(x, w)"),
    "tall": ((9, 128, 19, 61), (128, 1, 5, 5), "h = Conv<group = 128>(x, w)"),
}
CASES = [("emulator", "", name) for name in LAYERS if name != "tall"] + [
    *(
        ("cuda", tactic, name)
        for name in ("dense", "ragged", "relu", "epilogue")
        for tactic in (OWN_PRODUCT, "cublaslt")
    ),
    *(("cuda", tactic, "conv") for tactic in (OWN_PRODUCT, "cudnn")),
    ("cuda", "depthwise", "depthwise"),
    ("cuda", "depthwise strips", "tall"),
    ("cuda", "", "element"),
]


def layer(name):
    """With small inputs, and with one that is large enough to overflow a few results."""
    shape, weights, body = LAYERS[name]
    axes = ", ".join(map(str, shape))
    graph = f"g (float[{axes}] x) => (float[{', '.join('abcd'[: len(shape)])}] y) {{ {body}  y = Identity(h) }}"
    model = parse_model(graph, {"w": np.clip(random_array(*weights), -2, 2) * 4})
    small, large = random_array(*shape), random_array(*shape)
    large[(-1,) * len(shape)] = 5000 if name == "element" else 60000
    return model, small, large


def notices(messages):
    return [message for message in messages if "overflowed" in message]


@pytest.mark.parametrize(("device", "tactic", "name"), CASES)
def test_one_large_value_is_noticed_and_an_infinity_is_not(device, tactic, name, messages, monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", tactic)
    model, small, large = layer(name)
    with use_device(device) as device_name:
        engine = propfan.build(model, device=device_name, precision="fp16")
        small[(0,) * small.ndim] = np.inf
        assert not np.isfinite(engine.run({"x": small})["y"]).all()
        assert not notices(messages)
        assert relative_error(engine.run({"x": large})["y"], oracle(model, {"x": large})["y"]) < 3e-3


@pytest.mark.parametrize(("device", "tactic"), [("emulator", ""), ("cuda", OWN_PRODUCT), ("cuda", "cublaslt")])
@pytest.mark.parametrize("ending", ["h = Add(p, bias)", "c = Greater(bias, zero)  h = Where(c, p, hidden)"])
def test_infinities_of_the_models_own_neither_count_nor_hide_one(device, tactic, ending, messages, monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", tactic)
    weights, bias = random_array(72, 64), np.ones(64, np.float32)
    bias[::8], weights[-1] = -np.inf, np.where(np.arange(64) == 3, 9, 0)
    constants = {"w": weights, "bias": bias, "zero": np.float32(0), "hidden": np.float32(-np.inf)}
    body = f"p = MatMul(x, w)  {ending}  r = Relu(h)  y = MatMul(r, v)"
    model = parse_model(f"g (float[99, 72] x) => (float[99, 8] y) {{ {body} }}", constants | {"v": random_array(64, 8)})
    x = random_array(99, 72)
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision="fp16")
        for last in (1, 60000):
            assert not notices(messages)
            x[50, -1] = last
            assert relative_error(engine.run({"x": x})["y"], oracle(model, {"x": x})["y"]) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", ["recurrence block", "recurrence stepwise"])
def test_a_recurrent_state_that_grows_beyond_float16(tactic, monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", tactic)
    body = 'all, y = RNN<hidden_size = 32, activations = ["Relu"]>(x, w, r)'
    constants = {"w": random_array(1, 32, 32) / 6, "r": np.eye(32, dtype=np.float32)[None] * 1.5}
    model, inputs = (
        parse_model(f"g (float[t, 2, 32] x) => (float[1, 2, 32] y) {{ {body} }}", constants),
        {"x": random_array(33, 2, 32)},
    )
    expected = oracle(model, inputs)["y"]
    assert expected.max() > 2e5
    assert relative_error(propfan.build(model, device="cuda", precision="fp16").run(inputs)["y"], expected) < 1e-2


@pytest.mark.gpu
def test_the_wait_after_an_enqueue_names_the_tensor():
    torch = pytest.importorskip("torch")
    graph = "g (float[301, 72] x) => (float[301, 72] y) { h = MatMul(x, w)  y = MatMul(h, v) }"
    model = parse_model(graph, {"w": random_array(72, 72) * 100, "v": random_array(72, 72) / 1000})
    context = propfan.build(model, device="cuda", precision="fp16").make_context()
    x, y = torch.randn(301, 72, device="cuda"), torch.empty(301, 72, device="cuda")
    for _ in range(3):
        context.enqueue({"x": x}, {"y": y})
        context.wait()
    x *= 100
    context.enqueue({"x": x}, {"y": y})
    with pytest.raises(propfan.Error, match="'h' overflowed"):
        context.wait()
    context.enqueue({"x": x}, {"y": y})
    context.wait()
    assert relative_error(y.cpu().numpy(), oracle(model, {"x": x.cpu().numpy()})["y"]) < 3e-3
