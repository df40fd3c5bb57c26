"""One engine on one device gives the same bits for the same inputs and seed."""

import numpy as np
import pytest

import propfan
from support import ROOT, parse_model, random_array

DATA = ROOT / "tests/data"


def sums():
    """Operators whose result depends on the order of additions, at sizes that are split among threads."""
    model = parse_model(
        """g (float[N, 512] x, int64[N, 512] places) => (float total, float[1, 512] columns, float[N, 512] running,
                float[512, 512] gram, float[N, 512] soft, float[N, 512] scattered, float[N, 512] last,
                float[N, 512] noise) {
            total = ReduceSum<keepdims = 0>(x)
            columns = ReduceMean(x, first)
            running = CumSum(x, zero)
            t = Transpose(x)
            gram = MatMul(t, x)
            soft = Softmax<axis = 0>(x)
            scattered = ScatterElements<reduction = "add">(x, places, x)
            last = ScatterElements(x, places, x)
            noise = RandomNormalLike(x)
        }""",
        {"first": [0], "zero": 0},
    )
    return model, *({"x": random_array(n, 512), "places": random_array(n, 512, dtype=np.int64)} for n in (300, 11))


def stored(name, *shapes):
    return DATA / f"{name}.dynamo.onnx", *(dict(np.load(DATA / f"{name}.{shape}.inputs.npz")) for shape in shapes)


CASES = {
    "sums": sums,
    "bert": lambda: stored("tiny_bert", "3x17", "1x32"),
    "resnet": lambda: stored("tiny_resnet", 3, 1),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("precision", ["model", "fp16"])
@pytest.mark.parametrize("case", CASES)
def test_the_same_bits_in_every_run_context_and_load(case, precision, device):
    model, inputs, other_inputs = CASES[case]()
    engine = propfan.build(model, device=device, precision=precision, samples=[inputs], calibration={}, cache=False)

    def bits(context):
        context.seed(7)
        return {name: array.tobytes() for name, array in context.run(inputs).items()}

    context = engine.make_context()
    first = bits(context)
    # Enough runs for a GPU to go from plain launches to a graph.
    assert all(bits(context) == first for _ in range(8))
    context.run(other_inputs)
    assert bits(context) == first

    loaded = propfan.load(engine.to_bytes(), device=device, cache=False).make_context()
    loaded.run(other_inputs)
    assert bits(loaded) == first
