"""Layers as quantisers write them, with a rounding after every node, stay in 8 bits and give the model's codes."""

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])

# The channels before and after, groups, kernel and stride.
CONVS = {
    "dense": (48, 80, 1, 3, 1),
    "pointwise": (64, 256, 1, 1, 1),
    "few filters": (32, 24, 1, 3, 1),
    "stem": (3, 32, 1, 7, 2),
    "stem with no stride": (3, 16, 1, 3, 1),
    "patches": (3, 48, 1, 10, 10),
    "dilated stem": (1, 16, 1, 3, 1),
    "odd channels": (21, 37, 1, 3, 2),
    "odd pointwise": (24, 72, 1, 1, 1),
    "depthwise": (72, 72, 72, 3, 1),
    "tall depthwise": (40, 40, 40, 5, 2),
    "odd depthwise": (7, 21, 7, 3, 1),
    "narrow groups": (32, 32, 8, 3, 1),
}
# From the product's rounded result `r` to `t`.
TAILS = {
    "nothing": "t = Identity(r)",
    "residual": "t = Add(r, other)",
    "residual and relu": "s = Add(other, r)  t = Relu(s)",
    "relu6": "t = Clip(r, low, high)",
    "hard swish": "t = HardSwish(r)",
}


@pytest.fixture(autouse=True)
def check_every_tactic(monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_CHECK", "1")


def check_layer(device, product, shape, weights_shape, axis, tail, codes=np.uint8, result="codes", odd=""):
    """Scales are powers of two, so ties are many, and nothing but a smooth activation can change a code."""
    rng = np.random.default_rng(0)
    lowest, filters = np.iinfo(codes).min, weights_shape[axis]
    depth = np.prod(weights_shape) // filters
    constants = {
        "w": rng.integers(-127, 128, weights_shape, np.int8),
        "w_step": np.float32(2.0 ** (rng.integers(-8, -5, filters) - int(np.log2(depth) / 2))),
        "low": np.float32(0),
        "high": np.float32(6),
    }
    for name, step, zero in (("x", 1 / 16, 100), ("r", 1 / 16, 140), ("z", 1 / 32, 0), ("y", 1 / 32, 30)):
        constants |= {f"{name}_step": np.float32(step), f"{name}_zero": codes(lowest + zero + (name in odd))}
    start = f"""real = DequantizeLinear(x, x_step, x_zero)  weights = DequantizeLinear<axis = {axis}>(w, w_step)
        p = {product}(real, weights)  q = QuantizeLinear(p, r_step, r_zero)  r = DequantizeLinear(q, r_step, r_zero)"""
    type_name = np.dtype(codes).name
    ports = f"{type_name}{list(shape)} x"
    inputs = {"x": rng.integers(lowest, lowest + 256, shape, codes)}
    if "other" in tail:
        plain = propfan.build(parse_model(f"g ({ports}) => (r) {{ {start} }}", constants), device="reference")
        # With its channels last, like that of an earlier layer.
        inputs["z"] = rng.integers(lowest, lowest + 256, np.moveaxis(plain.run(inputs)["r"], 1, -1).shape, codes)
        ports += f", {type_name}{list(inputs['z'].shape)} z"
        order = [0, len(shape) - 1, *range(1, len(shape) - 1)]
        start += f" last = DequantizeLinear(z, z_step, z_zero)  other = Transpose<perm = {order}>(last)"
    end = "y = QuantizeLinear(t, y_step, y_zero)" if result == "codes" else "y = Identity(t)"
    model = parse_model(f"g ({ports}) => (y) {{ {start} {tail} {end} }}", constants)

    with use_device(device) as name:
        engine = propfan.build(model, device=name, tuning="never" if device == "emulator" else "if_needed")
        actual = engine.run(inputs)["y"]
    expected = propfan.build(model, device="reference").run(inputs)["y"]
    assert len(np.unique(expected)) > 40
    if "HardSwish" in tail:
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=1 if result == "codes" else 1e-5)
        assert result != "codes" or np.mean(actual != expected) < 0.05
    else:
        np.testing.assert_array_equal(actual, expected)
    if device != "cpu":
        (layer,) = (layer for layer in engine.layers if layer.kind in ("Conv", "MatMul"))
        assert " in int8 " in layer.detail
        assert ("+ residual" in layer.detail) == ("other" in tail)
    if device == "emulator":
        # Plain loops come first only where no kernel takes the layer. With tuning, they can win on a tiny one.
        assert not layer.tactic.startswith("generated")


def check_conv(device, name, tail, **options):
    channels, filters, groups, kernel, stride = CONVS[name]
    dilation = 2 if "dilated" in name else 1
    pads = [kernel // 2 * dilation] * 4
    product = f"Conv<group = {groups}, pads = {pads}, strides = {[stride] * 2}, dilations = {[dilation] * 2}>"
    weights = (filters, channels // groups, kernel, kernel)
    check_layer(device, product, (3, channels, 19, 22), weights, 0, TAILS[tail], **options)


@pytest.mark.parametrize("tail", ["nothing", "residual and relu"])
@pytest.mark.parametrize("name", CONVS)
def test_convolutions(device, name, tail):
    check_conv(device, name, tail)


@pytest.mark.parametrize("result", ["codes", "floats"])
@pytest.mark.parametrize("tail", ["residual", "relu6", "hard swish"])
@pytest.mark.parametrize("name", ["dense", "depthwise"])
def test_tails(device, name, tail, result):
    check_conv(device, name, tail, codes=np.int8, result=result)


@pytest.mark.parametrize("odd", ["xr", "zy", "ry"])
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("name", ["dense", "depthwise"])
def test_ties_round_before_an_odd_zero_point_is_added(device, name, tail, odd):
    check_conv(device, name, tail, odd=odd)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("channels", "kernel", "attributes"),
    [(1, [256], "strides = [128]"), (24, [3], "dilations = [128]"), (1, [16, 16], "strides = [10, 10]")],
)
def test_windows_that_no_8_bit_kernel_suits_stay_in_floating_point(device, precision, channels, kernel, attributes):
    x = random_array(2, channels, *([400] if len(kernel) == 1 else [46, 46]))
    weights = {"w": random_array(32, channels, *kernel) / np.float32(np.sqrt(channels * np.prod(kernel)))}
    model = parse_model(f"g (float{list(x.shape)} x) => (y) {{ y = Conv<{attributes}>(x, w) }}", weights)
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision=precision, samples=[{"x": x}], tuning="never")
        assert relative_error(engine.run({"x": x})["y"], oracle(model, {"x": x})["y"]) < 6e-2
    if device != "cpu":
        (layer,) = (layer for layer in engine.layers if layer.kind in ("Conv", "MatMul"))
        assert " in int8 " not in layer.detail
        assert not layer.tactic.startswith("generated")


@pytest.mark.parametrize(("rows", "depth", "width"), [(300, 128, 192), (77, 100, 50), (2, 312, 312), (200, 5, 64)])
def test_matmuls(device, rows, depth, width):
    check_layer(device, "MatMul", (rows, depth), (depth, width), 1, TAILS["residual"])
