"""What is compiled only in a run is as small as what the build cannot know."""

import numpy as np
import pytest

import propfan
from support import assert_close, oracle, parse_model, random_array

CONSTANTS = {"one": [1], "two": [2], "rows": [-1, 6], "unit": np.float32([1, 1])}
# As PyTorch writes squeeze(2) where the size is dynamic.
SQUEEZE = """n = Shape<start = 2>(x)  c = Equal(n, one)  s = If(c) <
    then_branch = t () => (float[] a) { a = Squeeze(x, two) }, else_branch = e () => (float[] b) { b = Identity(x) }>"""


def model_of(body, ports="float[b, 6, t] x", **constants):
    model = parse_model(f"g ({ports}) => (float[] y) {{ {body} }}", CONSTANTS | constants)
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    return model


def deferred_nodes(engine):
    return [source for layer in engine.layers if layer.kind == "Deferred" for source in layer.sources]


def check_shapes(model, device, shapes, **others):
    built = propfan.build(model, device=device)
    for engine in (built, propfan.load(built.to_bytes(), device=device)):
        for shape in shapes:
            inputs = {"x": random_array(*shape)} | others
            assert_close(engine.run(inputs), oracle(model, inputs))
    return built


def test_a_later_node_that_needs_one_rank_settles_a_squeeze(device):
    engine = check_shapes(model_of(f"{SQUEEZE}  [dense] y = Gemm(s, w)", w=random_array(6, 4)), device, [(3, 6, 1)])
    assert {"If", "Deferred"}.isdisjoint(layer.kind for layer in engine.layers)
    with pytest.raises(propfan.Error, match="rank"):
        engine.run({"x": random_array(3, 6, 2)})


@pytest.mark.parametrize("squeeze", [SQUEEZE, "s = Squeeze(x)"], ids=["If", "no axes"])
@pytest.mark.parametrize("rest", ["r = Relu(s)  f = Reshape(r, rows)  y = MatMul(f, w)", "r = Relu(s)  y = Softmax(r)"])
def test_every_rank_that_fits_runs_and_nothing_is_deferred(device, squeeze, rest):
    model = model_of(f"{squeeze}  {rest}", w=random_array(6, 4))
    assert deferred_nodes(check_shapes(model, device, [(3, 6, 1), (3, 6, 2), (1, 6, 2), (1, 6, 1)])) == []


def test_a_resize_by_computed_scales_is_deferred_alone(device):
    body = """d = Shape<start = 2>(x)  f = Cast<to = 1>(d)  q = Div(size, f)  scales = Concat<axis = 0>(unit, q)
              [resize] r = Resize(x, , scales)  [convolve] y = Conv(r, w)"""
    model = model_of(body, "float[b, 6, t] x, float[1] size", w=random_array(4, 6, 3))
    engine = check_shapes(model, device, [(2, 6, 4), (1, 6, 8)], size=np.float32([16]))
    assert set(deferred_nodes(engine)) <= {"resize"}


@pytest.mark.parametrize("op_type", ["ReduceSum", "CumSum", "Unsqueeze"])
def test_axes_that_are_an_input_defer_their_node_alone(device, op_type):
    model = model_of(f"[open] r = {op_type}(x, axes)  t = Tanh(r)  y = Softmax(t)", "float[b, 6, t] x, int64[1] axes")
    for axis in (0, 2):
        assert deferred_nodes(check_shapes(model, device, [(2, 6, 3)], axes=np.int64([axis]))) == ["open"]
