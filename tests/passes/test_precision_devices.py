"""Each fast device gives what the reference does for the same engine, in every reduced precision."""

import numpy as np
import onnx
import pytest

import propfan
from support import ROOT, oracle, parse_model, random_array, relative_error
from support.precision import images, in_layout, quantised_by_onnx_runtime, residual_network, tiny_bert

pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"])

# A device may compute wider than the reference. In 8 bits, a value between two codes then rounds the other way.
BOUNDS = {"tf32": 2e-3, "fp16": 2e-3, "bf16": 2e-2, "int8": 1e-2, "fp8": 4e-2}
NETWORKS = {"convolutions": lambda: (residual_network(), images(2)), "transformer": tiny_bert}


@pytest.fixture(autouse=True)
def check_every_tactic(monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_CHECK", "1")


def run_beside_the_reference(model, inputs, device, **options):
    """The one output of the device, and that of the reference."""
    portable = propfan.build(model, device="none", **options).to_bytes()
    engine = propfan.load(portable, device=device)
    assert not any(layer.on_host for layer in engine.layers if device == "cuda")
    return *engine.run(inputs).values(), *propfan.load(portable, device="reference").run(inputs).values()


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("kind", NETWORKS)
def test_a_network(device, kind, precision):
    model, samples = NETWORKS[kind]()
    results = run_beside_the_reference(model, samples[0], device, precision=precision, samples=samples)
    assert relative_error(*results) < BOUNDS[precision]


@pytest.mark.parametrize("precision", BOUNDS)
def test_a_deep_network_is_as_near_to_fp32_as_on_the_reference(device, precision):
    """Over 20 layers, each value that rounds the other way makes many later ones do so."""
    model, inputs = ROOT / "tests/data/tiny_resnet.dynamo.onnx", {"image": random_array(24, 3, 32, 32)}
    actual, expected = run_beside_the_reference(model, inputs, device, precision=precision, samples=[inputs])
    (exact,) = oracle(onnx.load(model), inputs).values()
    assert relative_error(actual, exact) < max(1.25 * relative_error(expected, exact), BOUNDS["tf32"])


@pytest.mark.parametrize(("form", "activations"), [("QDQ", "QUInt8"), ("QDQ", "QInt8"), ("QOperator", "QUInt8")])
@pytest.mark.parametrize("precision", ["model", "int8"])
def test_a_model_with_zero_points(tmp_path, device, form, activations, precision):
    model = quantised_by_onnx_runtime(tmp_path / "quantised.onnx", form, activations, per_channel=True)
    actual, expected = run_beside_the_reference(model, images(1, seed=2)[0], device, precision=precision)
    if (form, precision) == ("QOperator", "model"):
        np.testing.assert_array_equal(actual, expected)
    assert relative_error(actual, expected) < BOUNDS["int8"]


@pytest.mark.parametrize("batch", [1, 37, 201])
def test_int8_layers_are_exact(device, batch):
    """With scales that are powers of two no step rounds but the last, so every code must be the reference's."""
    rng = np.random.default_rng(0)
    shapes = {"wide": (176, 80, 3, 3), "narrow": (80, 176, 1, 1), "square": (72, 80, 1, 1)}
    constants = {name: rng.integers(-127, 128, shape, np.int8) for name, shape in shapes.items()}
    constants |= {f"{name}_scale": np.float32(2) ** rng.integers(-12, -9, shape[0]) for name, shape in shapes.items()}
    constants = {name: array if array.dtype == np.int8 else np.float32(array) for name, array in constants.items()}
    constants |= {"step": np.float32(1 / 8), "zero": np.int8(0), "bias": np.float32(rng.integers(-9, 9, 176) / 4)}
    weights = " ".join(f"{name}_real = DequantizeLinear<axis = 0>({name}, {name}_scale)" for name in shapes)
    model = parse_model(
        f"""g (int8[n, 80, 21, 19] x) => (int8[n, 72, 21, 19] y) {{
          {weights}
          a = DequantizeLinear(x, step, zero)
          b = Conv<pads = [1, 1, 1, 1]>(a, wide_real, bias)
          c = Relu(b)
          d = QuantizeLinear(c, step, zero)
          e = DequantizeLinear(d, step, zero)
          f = Conv(e, narrow_real)
          g = Add(f, a)
          h = QuantizeLinear(g, step, zero)
          i = DequantizeLinear(h, step, zero)
          j = Conv(i, square_real)
          y = QuantizeLinear(j, step, zero)
        }}""",
        constants,
    )
    inputs = {"x": rng.integers(-128, 128, (batch, 80, 21, 19), np.int8)}
    engine = propfan.build(model, device=device, dims={"n": batch})
    actual = engine.run(inputs)["y"][-2:]
    expected = propfan.build(model, device="reference").run({"x": inputs["x"][-2:]})["y"]
    assert len(np.unique(expected)) > 200
    if not any(layer.tactic.startswith("winograd") for layer in engine.layers):
        np.testing.assert_array_equal(actual, expected)
    assert relative_error(actual, expected) < BOUNDS["int8"]


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nchw4"])
@pytest.mark.parametrize("channels", [3, 32])
def test_int8_inputs_and_outputs(device, layout, channels):
    model = parse_model(
        f"""g (float[n, {channels}, 9, 7] x) => (float[n, 18, 9, 7] y) {{
          a = Conv<pads = [1, 1, 1, 1]>(x, first)
          b = Relu(a)
          y = Conv(b, second)
        }}""",
        {
            "first": random_array(32, channels, 3, 3) / np.float32(3 * channels**0.5),
            "second": random_array(18, 32, 1, 1) / np.float32(4),
        },
    )
    codes = np.random.default_rng(0).integers(-128, 128, (2, channels, 9, 7), np.int8)
    inputs = {"x": in_layout(codes, layout)}
    io = {"x": f"int8,layout:{layout},scale:1/64", "y": f"int8,layout:{layout},scale:1/32"}
    actual, expected = run_beside_the_reference(model, inputs, device, precision="int8", io=io, samples=[inputs])
    assert actual.dtype == np.int8
    assert np.abs(actual.astype(int) - expected).max() <= 1
    exact = oracle(model, {"x": codes / np.float32(64)})["y"]
    assert relative_error(actual, in_layout((exact * 32).clip(-128, 127), layout)) < 3e-2
