"""Between products in 16 bits, the GPU widens channels that are no multiple of 8, and the results stay the same."""

import re

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"])


def weights(*shape):
    return random_array(*shape) / np.float32(np.sqrt(np.prod(shape[1:]) if len(shape) > 2 else shape[0]))


def dense_model(body, width):
    """`body` leads from `a` to `b`, between two products."""
    constants = {"first": weights(16, width), "last": weights(width, 24), "square": weights(width, width)}
    constants |= {"gain": random_array(width), "table": random_array(5, width), "rows": np.array([4, 0, 2])}
    constants |= {
        "back": [-1],
        "one": [1],
        "nine": [9],
        "least": [-999],
        "end": [width + 1],
        "edges": [0, 1, 0, 0, 2, 0],
    }
    graph = f"g (float[n, 5, 16] x) => (float[a, b, 24] y) {{ a = MatMul(x, first)  {body}  y = MatMul(b, last) }}"
    return parse_model(graph, {name: value for name, value in constants.items() if re.search(rf"\b{name}\b", graph)})


def run(device, model, samples, precision="fp16"):
    """Checks the results, and returns the layers' descriptions."""
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision=precision, shapes={"x": samples[0].shape}, tuning="never")
        for x in samples:
            results = engine.run({"x": x})
            for output, expected in oracle(model, {"x": x}).items():
                assert relative_error(results[output], expected) < (3e-3 if precision == "fp16" else 3e-2)
        return [layer.detail for layer in engine.layers]


@pytest.mark.parametrize(("width", "precision"), [(9, "fp16"), (58, "bf16"), (180, "fp16")])
@pytest.mark.parametrize(
    "body",
    [
        "s = Add(a, gain)  b = Gelu(s)",
        "s = MatMul(a, square)  t = Tanh(s)  b = Add(a, t)",
        "s = Sigmoid(a)  b = Div(table, s)",
        "b = LayerNormalization(a, gain, gain)",
        "m = ReduceMax(a, back)  s = ReduceSum(a, back)  t = Sub(a, m)  b = Add(t, s)",
        "m = ReduceMean(a, one)  b = Mul(a, m)",
        "s = Gather<axis = 1>(a, rows)  p = Pad(s, edges)  b = Concat<axis = 1>(p, a)",
        "s = Slice(a, one, nine, one)  t = Tanh(s)  b = Transpose<perm = [1, 0, 2]>(t)",
        # These mix or move channels, and get them without the further ones.
        "s = Softmax(a)  b = Add(a, s)",
        "s = Slice(a, back, least, back, back)  b = Add(a, s)",
        "c = Concat<axis = 2>(a, a)  s = Slice(c, one, end, back)  b = Add(a, s)",
    ],
)
def test_no_product_has_a_ragged_row(device, body, width, precision):
    layers = run(device, dense_model(body, width), [random_array(7, 5, 16), random_array(1, 5, 16)], precision)
    assert not [layer for layer in layers if re.search(rf"MatMul .* by \[(\d+, )?{width}\b", layer)]


def test_a_mobile_block_has_no_kernel_that_pads(device):
    graph = """g (float[n, 16, h, w] x) => (float[n, 16, h, w] y) {
      e = Conv(x, expand, bias)  r = Relu(e)  d = Conv<group = 58, pads = [1, 1, 1, 1]>(r, spread, bias)
      m = GlobalAveragePool(d)  s = Conv(m, squeeze)  t = Relu(s)  u = Conv(t, excite, bias)  gate = Sigmoid(u)
      gated = Mul(d, gate)  y = Conv(gated, project)
    }"""
    constants = {"expand": weights(58, 16, 1, 1), "spread": weights(58, 1, 3, 3), "project": weights(16, 58, 1, 1)}
    constants |= {"squeeze": weights(14, 58, 1, 1), "excite": weights(58, 14, 1, 1), "bias": random_array(58)}
    layers = run(device, parse_model(graph, constants), [random_array(2, 16, 20, 18), random_array(1, 16, 3, 5)])
    assert not [layer for layer in layers if "58" in layer]
    assert sum(layer.startswith("excitation") for layer in layers) == 1


def test_an_output_is_written_as_it_is(device):
    model = parse_model(
        "g (float16[n, 16] x) => (float16[n, 91] y) { y = MatMul(x, w) }", {"w": np.half(weights(16, 91))}
    )
    assert len(run(device, model, [np.half(random_array(40, 16))])) == 1


def test_an_infinity_meets_no_zero(device):
    x = random_array(2, 5, 16)
    x[1, 3, 2] = np.inf
    run(device, dense_model("b = Tanh(a)", 58), [x])


def test_an_overflow_in_a_widened_layer_is_mended(device, messages):
    x = random_array(2, 5, 16)
    x[1, 3] = 60000
    run(device, dense_model("b = LayerNormalization(a, gain)", 58), [x])
    assert any("overflowed" in message for message in messages)


def test_denormal_weights_lose_nothing(device):
    graph = "g (float16[n, 16] x) => (float16[n, 24] y) { a = MatMul(x, first)  b = Relu(a)  y = MatMul(b, last) }"
    model = parse_model(graph, {"first": np.half(weights(16, 12) * 3000), "last": np.half(random_array(12, 24) * 1e-6)})
    run(device, model, [np.half(random_array(40, 16))])
