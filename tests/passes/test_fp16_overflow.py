"""A run in which float16 overflows widens the engine and gives the right answer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import propfan
from support import assert_close, oracle, parse_model, random_array, relative_error
from support.precision import dense_layers, product_types, rows

LAYERS = "h = MatMul(s, up)  {} = MatMul(h, down)"
PLACES = {
    "plain": "s = Identity(x)  " + LAYERS.format("y"),
    "branch": f"""s = Identity(x)  m = ReduceMax(x)  c = Greater(m, zero)  y = If(c) <
        then_branch = t () => (float[n, 32] u) {{ {LAYERS.format("u")} }},
        else_branch = e () => (float[n, 32] v) {{ v = Neg(x) }}>""",
    "loop": f"""y = Loop(two, yes, x) <body = b (int64 i, bool c, float[n, 32] s) => (bool d, float[n, 32] u) {{
        d = Identity(c)  {LAYERS.format("u")} }}>""",
    # Which axes go, and how many, is known only in a run.
    "deferred": """m = ReduceMax<keepdims = 0>(x)  k = Greater(m, zero)  f = Unsqueeze(k, first)  a = Compress(first, f)
        w = Unsqueeze(x, first)  s = Squeeze(w, a)  """
    + LAYERS.format("y"),
}


def overflowing(place):
    constants = {"up": random_array(32, 32) * 150, "down": random_array(32, 32) / 4800, "zero": np.float32(0)}
    constants |= {"two": np.int64(2), "yes": np.bool_(True), "first": np.int64([0])}
    return parse_model(f"g (float[n, 32] x) => (float[n, 32] y) {{ {PLACES[place]} }}", constants)


def error_of(engine, model, inputs):
    return relative_error(engine.run(inputs)["y"], oracle(model, inputs)["y"])


def notices(messages):
    return [message for message in messages if "overflowed" in message]


@pytest.mark.parametrize("place", PLACES)
def test_a_run_that_overflows_is_right(device, place, messages):
    model, x = overflowing(place), random_array(5, 32)
    engine = propfan.build(model, device=device, precision="fp16")
    assert error_of(engine, model, {"x": x}) < 3e-3
    assert not notices(messages)
    for scale in (100, 120, 1):
        assert error_of(engine, model, {"x": x * scale}) < 3e-3
    # The CPU computes in float32 to begin with. So does a GPU's kernel where the next product is float32.
    narrows = device == "reference" or (device == "cuda" and place in ("plain", "branch"))
    assert ["'h'" in notice for notice in notices(messages)] == ([True] if narrows else [])


@pytest.mark.parametrize("place", PLACES)
def test_a_saved_engine_stays_wide(place, messages):
    model, inputs = overflowing(place), {"x": random_array(5, 32) * 100}
    # No model is at hand when an engine that was loaded widens.
    engine = propfan.load(propfan.build(model, device="none", precision="fp16").to_bytes(), device="reference")
    engine.run(inputs)
    for copy in (propfan.load(engine.to_bytes(), device="reference"), engine.clone("reference")):
        assert error_of(copy, model, inputs) < 3e-3
    assert len(notices(messages)) == 1


@pytest.mark.parametrize("place", PLACES)
def test_samples_show_an_overflow_anywhere(device, place, messages):
    model, inputs = overflowing(place), {"x": random_array(5, 32) * 100}
    assert propfan.calibrate(model, [inputs], device=device)["h"][1] > 65504
    assert error_of(propfan.build(model, device=device, precision="fp16", samples=[inputs]), model, inputs) < 3e-3
    assert not notices(messages)


def test_precision_applies_in_a_deferred_node():
    model, inputs = overflowing("deferred"), {"x": random_array(5, 32)}
    engine = propfan.build(model, device="reference", precision="fp16")
    assert "Deferred" in [layer.kind for layer in engine.layers]
    assert 1e-4 < error_of(engine, model, inputs) < 3e-3


def test_one_run_finds_every_overflow_and_widens_no_more(messages):
    model, (inputs,) = dense_layers(1, 300, 300, 3e-3, 3e-3, 1, 300, 300, 3e-3, 3e-3, 1), rows(1)
    engine = propfan.build(model, device="reference", precision="fp16")
    assert error_of(engine, model, inputs) < 5e-3
    (notice,) = notices(messages)
    assert "'h2', 'h7'" in notice
    wide = [name for name, element in product_types(engine).items() if element == "float32"]
    assert wide == ["dense2", "dense3", "dense7", "dense8"]


def test_an_overflow_that_leaves_no_infinity_in_the_result(device):
    body = "h = MatMul(x, w)  s = Mul(h, small)  y = Tanh(s)"
    constants = {"w": random_array(32, 32) * 150, "small": np.float32([1e-5] * 32)}
    model = parse_model(f"g (float[n, 32] x) => (float[n, 32] y, float[n, 32] h) {{ {body} }}", constants)
    engine = propfan.build(model, device=device, precision="fp16")
    assert error_of(engine, model, {"x": random_array(5, 32) * 100}) < 3e-3


def test_an_input_beyond_float16(device):
    model, (inputs,) = dense_layers(1e-2, 1e-2), rows(1)
    engine = propfan.build(model, device=device, precision="fp16")
    assert error_of(engine, model, {"x": inputs["x"] * 1e6}) < 3e-3


def test_an_infinity_that_comes_in_widens_nothing(messages):
    model, (inputs,) = dense_layers(1, 1), rows(1)
    inputs["x"][0, :2] = np.inf, np.nan
    engine = propfan.build(model, device="reference", precision="fp16")
    assert np.isfinite(engine.run(inputs)["y"]).all(axis=1).tolist() == [False] + [True] * (len(inputs["x"]) - 1)
    assert not notices(messages)


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_the_files_own_float16_overflows_as_it_says(device, precision, messages):
    model = parse_model("g (float[n] x) => (float[n] y) { h = Cast<to = 10>(x)  y = Cast<to = 1>(h) }")
    engine = propfan.build(model, device=device, precision=precision)
    assert engine.run({"x": np.float32([1, 1e5])})["y"].tolist() == [1, np.inf]
    assert not notices(messages)


def test_the_repeated_run_draws_the_same_numbers_and_advances_state_once():
    body = "r = RandomUniformLike(x)  s = Add(x, r)  " + LAYERS.format("y") + "  next = Add(count, one)"
    constants = {"up": random_array(32, 32) * 150, "down": random_array(32, 32) / 4800, "one": np.int64(1)}
    outputs = "float[n, 32] y, float[n, 32] r, int64 next, int64 count"
    model = parse_model(f"g (float[n, 32] x, int64 count) => ({outputs}) {{ {body} }}", constants)
    x, runs = random_array(5, 32) * 100, {}
    for precision in ("fp32", "fp16"):
        context = propfan.build(model, device="reference", precision=precision).make_context()
        context.seed(7)
        context.bind("count", np.int64(0))
        context.carry("next", "count")
        runs[precision] = [context.run({"x": x}) for _ in range(2)]
    assert_close(runs["fp16"][0]["r"], runs["fp32"][0]["r"], 0, 0)
    assert_close(runs["fp16"][1]["r"], runs["fp32"][1]["r"], 0, 0)
    assert [run["count"] for run in runs["fp16"]] == [0, 1]
    assert relative_error(runs["fp16"][0]["y"], runs["fp32"][0]["y"]) < 3e-3


def test_threads_that_overflow_together_widen_once(messages):
    model, inputs = overflowing("plain"), {"x": random_array(200, 32) * 100}
    engine = propfan.build(model, device="reference", precision="fp16")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: engine.run(inputs)["y"], range(32)))
    assert max(relative_error(result, oracle(model, inputs)["y"]) for result in results) < 3e-3
    assert len(notices(messages)) == 1


def test_enqueue_on_the_host_has_the_right_result():
    model, x = overflowing("plain"), random_array(5, 32) * 100
    context, y = propfan.build(model, device="reference", precision="fp16").make_context(), np.empty_like(x)
    context.enqueue({"x": x}, {"y": y})
    context.wait()
    assert relative_error(y, oracle(model, {"x": x})["y"]) < 3e-3


def test_the_other_operand_of_a_huge_one_does_not_underflow(device):
    body = """e = Exp(x)  n = Neg(x)  f = Exp(n)  t = Transpose(f)  y = MatMul(e, t)"""
    model = parse_model(f"g (float[n, 32] x) => (float[n, n] y) {{ {body} }}")
    engine = propfan.build(model, device=device, precision="fp16")
    assert error_of(engine, model, {"x": random_array(5, 32) - 20}) < 3e-3
