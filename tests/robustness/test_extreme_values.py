"""Denormals, outliers, infinities and NaNs reach the results that the model says they reach, and no others."""

import numpy as np
import pytest

import propfan
from support import assert_close, check, make_model, node, node_model, oracle, parse_model, random_array

TINY = np.float32([0, 1e-45, 3e-42, 1e-39, 1e-38, 2e-38, 0.5, 1])
NUMBERS = {"eps": np.float32(1e-38), "big": np.float32(1e30), "zero": np.float32(0), "half": np.float32(0.5)}
NO_DATA = [-9999, 1e12, -3.4028235e38, np.inf, np.nan]


@pytest.mark.parametrize(
    ("body", "formula"),
    [
        ("s = Add(x, eps)  l = Log(s)  y = Mul(x, l)", lambda x: x * np.log(x + NUMBERS["eps"])),
        ("s = Max(x, eps)  y = Log(s)", lambda x: np.log(np.maximum(x, NUMBERS["eps"]))),
        ("s = Add(x, eps)  y = Div(x, s)", lambda x: x / (x + NUMBERS["eps"])),
        ("y = Sqrt(x)", np.sqrt),
        ("y = Mul(x, big)", lambda x: x * NUMBERS["big"]),
        ("y = Mul(x, half)", lambda x: x / 2),
        ("c = Greater(x, zero)  y = Cast<to = 1>(c)", np.sign),
        ("c = Cast<to = 9>(x)  y = Cast<to = 1>(c)", np.sign),
        ("s = ReduceSum(x, last)  y = Sqrt(s)", lambda x: np.sqrt(x.sum(1, keepdims=True))),
        ("p = MatMul(x, ones)  s = Add(p, eps)  y = Log(s)", lambda x: np.log(x + x + NUMBERS["eps"])),
        ("r = Sqrt(x)  y = MatMul(r, ones)", lambda x: 2 * np.sqrt(x)),
    ],
)
def test_denormals_count_where_they_show(device, body, formula):
    constants = NUMBERS | {"last": np.int64([1]), "ones": np.ones((2, 2), np.float32)}
    model = parse_model(f"g (float[n, 2] x) => (float[n, m] y) {{ {body} }}", constants)
    x = np.tile(TINY, 5000).repeat(2).reshape(-1, 2)  # enough for several threads
    check(model, {"x": x}, device, {"y": formula(x)}, rtol=1e-5, atol=0, threads=2)


@pytest.mark.parametrize("body", ["p = Exp(x)  y = Log(p)", "p = Softmax(x)  y = Log(p)"])
def test_exponentials_underflow_gradually(device, body):
    x = np.float32([[0, -79, -81, -87, -88, -90, -95]])
    check(parse_model(f"g (float[1, 7] x) => (float[1, 7] y) {{ {body} }}"), {"x": x}, device, {"y": x})


def test_denormals_count_across_a_branch(device):
    branches = "then_branch = t () => (float[8] a) { a = Sqrt(p) }, else_branch = e () => (float[8] b) { b = Neg(p) }"
    model = parse_model(f"g (float[8] x, bool c) => (float[8] y) {{ p = Add(x, x)  y = If(c) <{branches}> }}")
    check(model, {"x": TINY, "c": np.array(True)}, device, {"y": np.sqrt(2 * TINY)}, atol=0)


@pytest.mark.parametrize("ending", ["y = Relu(p)", "y = LeakyRelu(p)", "s = Max(p, half)  l = Log(s)  y = Mul(l, p)"])
def test_cpu_products_flush_denormals_that_cannot_show(ending):
    """Many processors would take a hundred times as long."""
    constants = NUMBERS | {"w": np.ones((8, 8), np.float32)}
    model = parse_model(f"g (float[8, 8] x) => (float[8, 8] y) {{ p = MatMul(x, w)  {ending} }}", constants)
    assert not propfan.build(model, device="cpu").run({"x": np.full((8, 8), 1e-39, np.float32)})["y"].any()


def check_untouched_results(model, x, place, value, engine):
    """Results that do not see `place` keep their values. The others are what the oracle says."""
    clean = oracle(model, {"x": x})["y"]
    x = x.copy()
    x[place] = np.nan
    is_touched = np.isnan(oracle(model, {"x": x})["y"])
    assert is_touched.any() and not is_touched.all()
    x[place] = value
    actual, expected = engine.run({"x": x})["y"], oracle(model, {"x": x})["y"]
    assert_close(actual[~is_touched], clean[~is_touched], atol=2e-5)
    assert_close(actual[is_touched], expected[is_touched], atol=1e-5 * abs(value) if np.isfinite(value) else 0)


@pytest.mark.parametrize("value", NO_DATA)
@pytest.mark.parametrize(("tactic", "typical"), [("winograd 2x2", 8), ("winograd 4x4", 64)])
def test_winograd_keeps_an_outlier_to_its_windows(tactic, typical, value):
    constants = {"w": random_array(40, 19, 3, 3) / 40, "b": random_array(40)}
    model = node_model("Conv", {"x": (np.float32, [1, 19, "h", "w"])}, constants=constants, pads=[1] * 4)
    built = propfan.build(model, device="cpu", tuning="never", dims={"h": typical, "w": typical})
    assert tactic in [layer.tactic for layer in built.layers]
    x = random_array(1, 19, 9, 10)
    for pixel in range(90):
        check_untouched_results(model, x, (0, pixel % 19, *divmod(pixel, 10)), value, built)
    x[..., 5:] = 0
    check_untouched_results(model, x, (0, 18, slice(3, 6), slice(6, 8)), value, built)


@pytest.mark.parametrize("value", NO_DATA)
@pytest.mark.parametrize(
    ("size", "kernel", "attributes"),
    [
        ((43,), (3,), {"dilations": [3], "pads": [3, 3]}),
        ((31,), (7,), {"pads": [6, 0], "group": 2}),
        ((47,), (8,), {"strides": [2], "pads": [3, 3]}),
        ((7, 9), (5, 5), {"pads": [2] * 4}),
        ((8, 9), (5, 6), {"pads": [2] * 4}),
        ((3, 5, 6), (3, 3, 3), {"pads": [1] * 6}),
    ],
)
def test_winograd_with_any_window_keeps_an_outlier_to_it(size, kernel, attributes, value):
    axes = ["a", "c", "d"][: len(size)]
    weights = random_array(34, 32 // attributes.get("group", 1), *kernel) / (10 * np.prod(kernel, dtype=np.float32))
    model = node_model("Conv", {"x": (np.float32, [1, 32, *axes])}, constants={"w": weights}, **attributes)
    built = propfan.build(model, device="cpu", tuning="never", dims=dict.fromkeys(axes, 240))
    assert any(layer.tactic.startswith("winograd") for layer in built.layers)
    x = random_array(1, 32, *size)
    for number, pixel in enumerate(np.ndindex(size)):
        check_untouched_results(model, x, (0, number % 32, *pixel), value, built)


def winograd_engine(weights, **attributes):
    axes = ["a", "c"][: weights.ndim - 2]
    model = node_model("Conv", {"x": (np.float32, [1, 32, *axes])}, constants={"w": weights}, **attributes)
    engine = propfan.build(model, device="cpu", tuning="never", dims=dict.fromkeys(axes, 240))
    assert any(layer.tactic.startswith("winograd") for layer in engine.layers)
    return model, engine


@pytest.mark.parametrize("quiet", [0, 1e-25])
@pytest.mark.parametrize("kernel", [(3,), (7,), (3, 3), (5, 5)])
def test_winograd_leaves_no_noise_where_a_mask_has_left_zeros(kernel, quiet):
    """A norm after it would make that as large as the signal."""
    model, engine = winograd_engine(random_array(21, 32, *kernel), pads=[kernel[0] // 2] * (2 * len(kernel)))
    for length in range(8, 15):
        x = random_array(1, 32, *[24] * len(kernel))
        x[..., length:] *= quiet
        actual, expected = (
            y["y"][..., length + kernel[0] // 2 :] for y in (engine.run({"x": x}), oracle(model, {"x": x}))
        )
        assert_close(actual, expected, rtol=0, atol=quiet * 1e-3)


@pytest.mark.parametrize("kernel", [(9,), (5, 5)])
def test_winograd_keeps_an_outlier_from_taps_that_are_masked(kernel):
    weights = random_array(21, 32, *kernel) / 40
    weights.reshape(21, 32, -1)[..., np.prod(kernel) // 2 :] = 0
    model, engine = winograd_engine(weights, pads=[kernel[0] // 2] * (2 * len(kernel)))
    for place in range(5, 12):
        x = random_array(1, 32, *[20] * len(kernel))
        x[(0, 3, *[place] * len(kernel))] = -3e9
        assert_close(engine.run({"x": x}), oracle(model, {"x": x}), rtol=1e-3, atol=2e-5)


def test_a_loaded_engine_has_the_weights_for_an_outlier(tmp_path):
    x = random_array(1, 64, 30, 30)
    model = node_model("Conv", {"x": x}, constants={"w": random_array(64, 64, 3, 3) / 40})
    propfan.build(model, device="cpu", tuning="never").save(tmp_path / "engine")
    engine = propfan.load(tmp_path / "engine", device="cpu", tuning="never")
    assert "winograd 4x4" in [layer.tactic for layer in engine.layers]
    check_untouched_results(model, x, (0, 3, 9, 14), 1e20, engine)


@pytest.mark.parametrize("value", NO_DATA[1:4])
@pytest.mark.parametrize(
    ("x", "weights", "attributes"),
    [
        ((1, 8, 12, 12), (8, 8, 3, 3), {"strides": [2, 2]}),
        ((1, 32, 12, 12), (32, 16, 5, 6), {"strides": [2, 2], "pads": [2, 1, 0, 3]}),
        ((2, 6, 7, 7), (6, 4, 2, 7), {"strides": [3, 3], "group": 2, "output_padding": [1, 2]}),
        ((1, 32, 300), (32, 16, 7), {"strides": [2]}),
        ((1, 32, 300), (32, 16, 11), {"strides": [3]}),
        ((1, 4, 9), (4, 1, 5), {"strides": [3], "group": 4}),
        ((1, 3, 5, 5, 5), (3, 2, 3, 3, 3), {"strides": [2, 2, 2]}),
    ],
)
def test_a_transposed_convolution_has_no_taps_of_its_own(device, x, weights, attributes, value):
    x = random_array(*x)
    model = node_model("ConvTranspose", {"x": x}, constants={"w": random_array(*weights) / 20}, **attributes)
    check_untouched_results(model, x, (0, 2, *[4] * (x.ndim - 2)), value, propfan.build(model, device=device))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_an_antialiasing_filter_ends_where_it_should(device, mode):
    x = random_array(1, 1, 1, 41)
    nodes = [node("Resize", ["x", "", "scales"], "y", mode=mode, antialias=1)]
    model = make_model(nodes, {"x": x}, ["y"], {"scales": np.float32([1, 1, 1, 0.37])})
    engine = propfan.build(model, device=device)
    for column in range(5, 36):
        check_untouched_results(model, x, (..., column), np.inf, engine)


def attention_model(between, after, element="float"):
    ports = f"{element}[2, 2, n, 8] q, {element}[2, 2, 8, n] k, {element}[2, 2, n, 8] v, bool[2, 1, n, n] seen"
    body = f"s = MatMul(q, k)  {between}  p = Softmax(t)  {after}  y = MatMul(w, v)"
    dtype = {"float": np.float32, "double": np.float64}[element]
    constants = {"zero": dtype(0), "hidden": dtype(-np.inf), "half": dtype(0.5)}
    shapes = {"q": (2, 2, 40, 8), "k": (2, 2, 8, 40), "v": (2, 2, 40, 8)}
    inputs = {name: random_array(*shape, dtype=dtype) for name, shape in shapes.items()}
    inputs["seen"] = random_array(2, 1, 40, 40, dtype=bool)
    return parse_model(f"g ({ports}) => ({element}[2, 2, n, 8] y) {{ {body} }}", constants), inputs


@pytest.mark.parametrize("element", ["float", "double"])
def test_clearing_nan_after_attention_clears_every_nan(device, element):
    masking = "m = Where(seen, zero, hidden)  t = Add(s, m)"
    model, inputs = attention_model(masking, "bad = IsNaN(p)  w = Where(bad, zero, p)", element)
    inputs["seen"][0, 0, 3] = False
    inputs["q"][0, 1, 5, 2], inputs["q"][1, 0, 38, 0], inputs["k"][1, 1, 2, 7] = np.nan, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = oracle(model, inputs, using="onnx")
    assert np.isfinite(expected["y"]).all()
    check(model, inputs, device, expected)


@pytest.mark.parametrize("element", ["float", "double"])
def test_a_score_that_a_mask_replaces_is_gone(device, element):
    model, inputs = attention_model("r = Where(seen, s, hidden)  t = Mul(r, half)", "w = Identity(p)", element)
    inputs["seen"][..., 30:] = False
    inputs["k"][0, :, :, 33], inputs["k"][1, :, 0, 39] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = oracle(model, inputs, using="onnx")
    assert np.isfinite(expected["y"]).all()
    check(model, inputs, device, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", ["hopper", "flash"])
def test_the_kernels_on_tensor_cores_clear_and_replace_alike(tactic, monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", tactic)
    model, inputs = attention_model("t = Where(seen, s, hidden)", "bad = IsNaN(p)  w = Where(bad, zero, p)")
    inputs["seen"][..., 20] = inputs["seen"][0, 0, 3] = False
    inputs["k"][0, :, :, 20], inputs["q"][0, 1, 5, 2] = np.nan, np.nan
    with np.errstate(invalid="ignore"):
        expected = oracle(model, inputs, using="onnx")
    assert_close(propfan.build(model, device="cuda", precision="fp16").run(inputs), expected, 1e-2, 1e-2)
