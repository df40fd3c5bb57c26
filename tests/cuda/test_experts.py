"""A mixture of experts that gathers a matrix for each token stores none of them on the GPU."""

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"])

DEPTH, WIDTH = 48, 40
# By name: the shape of an expert, and the nodes that lead from the gathered ones to `p`.
SPELLINGS = {
    "row": ((DEPTH, WIDTH), "r = Unsqueeze(x, one)  p = MatMul(r, g)"),
    "column": ((WIDTH, DEPTH), "c = Unsqueeze(x, two)  p = MatMul(g, c)"),
    "transposed": ((WIDTH, DEPTH), "r = Unsqueeze(x, one)  t = Transpose<perm = [0, 2, 1]>(g)  p = MatMul(r, t)"),
}


@pytest.mark.parametrize(("experts", "precision"), [(5, "fp16"), (5, "fp32"), (70, "fp16")])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_token_gets_its_own_expert(device, spelling, experts, precision):
    shape, body = SPELLINGS[spelling]
    graph = f"""g (float[n, {DEPTH}] x, int64[n] chosen) => (float[n, {WIDTH}] y) {{
      g = Gather(table, chosen)  {body}  y = Flatten(p)
    }}"""
    axes = {name: [axis] for axis, name in enumerate(["one", "two"], 1) if name in body}
    model = parse_model(graph, {"table": random_array(experts, *shape)} | axes)
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision=precision, dims={"n": 33})
        for count in (33, 1):
            inputs = {"x": random_array(count, DEPTH), "chosen": np.arange(count) * 7 % (2 * experts) - experts}
            error = relative_error(engine.run(inputs)["y"], oracle(model, inputs)["y"])
            assert error < (2e-3 if precision == "fp16" else 1e-5)
        with pytest.raises(propfan.Error, match="index"):
            engine.run({"x": random_array(2, DEPTH), "chosen": np.array([experts, 0])})
        assert not [layer for layer in engine.layers if layer.detail.endswith(f"{shape[0]}, {shape[1]}]")]
