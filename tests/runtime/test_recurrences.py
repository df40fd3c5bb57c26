"""Recurrent layers, and Loops like them, as one kernel."""

import numpy as np
import pytest
from onnx import numpy_helper

import propfan
from support import assert_close, check, oracle, parse_model, random_array, relative_error
from support.recurrent import recurrent_layer

BOUNDS = {"fp32": 2e-6, "tf32": 2e-3, "fp16": 2e-3, "bf16": 2e-2}


def is_one_kernel(engine):
    kinds = [layer.kind for layer in engine.layers]
    return kinds.count("Recurrence") == 1 and "Loop" not in kinds


def compare(engine, model, samples, precision="fp32"):
    """Three runs of each sample, which on a GPU are plain, captured and replayed."""
    for sample in samples:
        first, *others = (engine.run(sample) for _ in range(3))
        for name, expected in oracle(model, sample).items():
            assert relative_error(first[name], expected) < BOUNDS[precision], name
            for other in others:
                np.testing.assert_array_equal(other[name], first[name])


LAYERS = [
    ("LSTM", 2, {}),
    ("LSTM", 37, {"direction": "bidirectional"}),
    ("LSTM", 200, {"direction": "reverse"}),
    ("GRU", 130, {"direction": "bidirectional"}),
    ("GRU", 72, {"linear_before_reset": 1}),
    ("RNN", 333, {"direction": "bidirectional"}),
    ("RNN", 3200, {}),
]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(("op_type", "hidden", "attributes"), LAYERS)
def test_a_layer_is_one_kernel_at_any_size(device, precision, op_type, hidden, attributes):
    model, sample = recurrent_layer(op_type, hidden, **attributes)
    engine = propfan.build(model, device=device, precision=precision)
    assert is_one_kernel(engine)
    compare(engine, model, [sample(9, 3), sample(1, 1), sample(4, 101)], precision)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("batch", [1, 1000])
@pytest.mark.parametrize(
    ("team", "op_type", "hidden"),
    [
        ("block", "LSTM", 45),
        ("block", "GRU", 70),
        ("cluster", "LSTM", 150),
        ("cluster", "GRU", 333),
        ("grid", "LSTM", 37),
        ("grid", "GRU", 515),
        ("grid", "LSTM", 1000),
        ("stepwise", "LSTM", 37),
        ("stepwise", "GRU", 264),
    ],
)
def test_each_kind_of_team(monkeypatch, team, op_type, hidden, batch, precision):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", f"recurrence {team}")
    model, sample = recurrent_layer(op_type, hidden, direction="bidirectional")
    engine = propfan.build(model, device="cuda", precision=precision, dims={"batch": batch}, tuning="never")
    if not any(layer.tactic.startswith(f"recurrence {team}") for layer in engine.layers):
        assert team == "cluster" or hidden > 500
        pytest.skip("this GPU has no such team")
    compare(engine, model, [sample(30, 1), sample(7, 11), sample(3, 301)], precision)


@pytest.mark.gpu
@pytest.mark.parametrize("team", ["block", "cluster", "grid"])
def test_a_nan_of_any_bits_stays_in_its_row(monkeypatch, team):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", f"recurrence {team}")
    model, sample = recurrent_layer("RNN", 50)
    inputs = sample(6, 3)
    expected = oracle(model, inputs)["last"]
    inputs["first"].view(np.uint32)[0, 1] = 0xFFFFFFFF
    expected[0, 1] = np.nan
    assert_close(propfan.build(model, device="cuda").run(inputs)["last"], expected)


@pytest.mark.parametrize(("op_type", "hidden", "batch"), [("LSTM", 400, 1), ("GRU", 600, 2), ("LSTM", 70, 120)])
def test_the_threads_change_no_bit(op_type, hidden, batch):
    model, sample = recurrent_layer(op_type, hidden)
    inputs = sample(12, batch)
    alone, *others = (propfan.build(model, device="cpu", threads=count).run(inputs) for count in (1, 2, 5))
    assert_close(alone, oracle(model, inputs))
    for other in others:
        assert_close(other, alone, 0, 0)


@pytest.fixture(params=["", "recurrence stepwise"])
def _both_ways(request, device, monkeypatch):
    if request.param and device != "cuda":
        pytest.skip("a tactic of the GPU")
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", request.param)


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("op_type", ["LSTM", "GRU"])
def test_weights_that_are_inputs(device, op_type):
    model, sample = recurrent_layer(op_type, 70, constant_weights=False, direction="bidirectional")
    engine = propfan.build(model, device=device)
    assert is_one_kernel(engine) or device == "reference"
    compare(engine, model, [sample(7, 2), sample(7, 2)])


@pytest.mark.usefixtures("_both_ways")
def test_no_steps_and_no_rows(device):
    model, sample = recurrent_layer("GRU", 20, direction="bidirectional")
    engine = propfan.build(model, device=device)
    inputs = sample(0, 3)
    assert_close(engine.run(inputs), {"y": np.zeros((0, 2, 3, 20), np.float32), "last": np.zeros_like(inputs["first"])})
    assert engine.run(sample(5, 0))["y"].shape == (5, 2, 0, 20)


def test_directions_with_different_activations(device):
    model, sample = recurrent_layer("RNN", 20, direction="bidirectional", activations=["Tanh", "Relu"])
    engine = check(model, sample(6, 2), device)
    assert [layer.kind for layer in engine.layers].count("Recurrence") == (0 if device == "reference" else 2)


def test_a_time_limit_ends_a_long_sequence():
    model, sample = recurrent_layer("LSTM", 1024)
    engine = propfan.build(model, device="cpu")
    with pytest.raises(propfan.Error, match="time limit"):
        engine.run(sample(3000, 1), timeout=0.05)


def scan(body, attributes=""):
    """A Scan over x with the states a and b, whose body gives c, d and the item e."""
    state = "float[3, 8]"
    graph = f"""g (float[t, 3, 8] x, {state} p, {state} q) => ({state} r, {state} s, float[?, ?, ?] y) {{
      r, s, y = Scan<num_scan_inputs = 1, {attributes} body = step ({state} a, {state} b, {state} v)
        => ({state} c, {state} d, float[?, ?] e) {{ {body} }}>(p, q, x)
    }}"""
    weights = {"u": random_array(8, 8) / 3, "w": random_array(8, 8) / 3, "wide": random_array(8, 16) / 3}
    return parse_model(graph, weights | {"bias": random_array(8), "zero": np.float32(0)})


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize(
    ("body", "attributes", "fuses"),
    [
        ("i = MatMul(v, u)  h = MatMul(a, w)  m = Sum(i, h, bias, b)  c = Tanh(m)  d = Mul(c, v)"
         "  e = Neg(c)", "", True),
        ("h = MatMul(b, w)  c = Add(h, v)  d = Identity(a)  e = Identity(b)", "scan_input_directions = [1],", True),
        ("h = MatMul(a, wide)  c, g = Split<axis = 1, num_outputs = 2>(h)  k = Less(g, v)  d = Where(k, b, zero)"
         "  e = Add(c, d)", "", True),
        ("h = MatMul(a, w)  c = Tanh(h)  g = MatMul(c, u)  f = MatMul(g, u)  d = Max(f, b)  e = Mul(d, v)", "", True),
        ("m = Add(a, v)  h = MatMul(m, w)  c = Tanh(h)  d = Sub(b, c)  e = Abs(d)", "", True),
        ("h = MatMul(a, w)  c = Softmax(h)  d = Add(b, c)  e = Add(d, v)", "", False),
        ("h = MatMul(a, w)  c = Tanh(h)  d = Add(b, v)  e = Identity(c)", "", False),
        ("h = MatMul(a, wide)  c = Add(a, b)  d = Add(b, v)  e = Tanh(h)", "", False),
        ("k = Transpose(v)  m = MatMul(k, v)  h = MatMul(a, m)  c = Tanh(h)  d = Add(b, c)  e = Neg(d)", "", False),
        ("h = MatMul(a, w)  k = Cast<to = 6>(h)  c = Cast<to = 1>(k)  d = Add(b, c)  e = Add(d, v)", "", False),
    ],
)  # fmt: skip
def test_a_cell_written_as_a_scan(device, body, attributes, fuses):
    model = scan(body, attributes)
    engine = propfan.build(model, device=device)
    assert is_one_kernel(engine) == (fuses and device != "reference")
    for steps in (5, 1):
        inputs = {"x": random_array(steps, 3, 8), "p": random_array(3, 8), "q": random_array(3, 8)}
        assert_close(engine.run(inputs), oracle(model, inputs))


@pytest.mark.parametrize(("width", "fuses"), [(64, True), (4096, False)])
def test_wide_values_are_not_kept_for_all_steps(device, width, fuses):
    model = scan("k = MatMul(v, up)  l = Relu(k)  m = MatMul(l, down)  h = MatMul(a, w)  c = Add(h, m)"
                 "  d = Add(b, c)  e = Tanh(d)")  # fmt: skip
    weights = {"up": random_array(8, width), "down": random_array(width, 8) / width}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    engine = check(model, {"x": random_array(5, 3, 8), "p": random_array(3, 8), "q": random_array(3, 8)}, device)
    assert is_one_kernel(engine) == (fuses and device != "reference")


def test_a_loop_that_picks_its_rows(device):
    model = parse_model(
        """g (int64[t] order, float[k, 3, 8] x, float[3, 8] p) => (float[3, 8] r, float[t, 3, 8] y) {
          sizes = Shape(order)  trips = Squeeze(sizes)
          r, y = Loop<body = step (int64 i, bool go, float[3, 8] a) => (bool on, float[3, 8] c, float[3, 8] e) {
            on = Identity(go)  at = Gather(order, i)  v = Gather(x, at)  h = MatMul(a, w)  c = Add(h, v)  e = Tanh(c)
          }>(trips, , p)
        }""",
        {"w": random_array(8, 8) / 3},
    )
    inputs = {"order": np.array([2, -1, 0, 2, 1]), "x": random_array(4, 3, 8), "p": random_array(3, 8)}
    engine = check(model, inputs, device)
    assert is_one_kernel(engine) or device == "reference"
    with pytest.raises(propfan.Error, match="out of range"):
        engine.run(inputs | {"order": np.array([1, 4])})
