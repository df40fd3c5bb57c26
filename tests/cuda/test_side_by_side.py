"""Independent branches of a model run at once in the GPU's graph, and give the bits that they give one by one."""

import numpy as np
import pytest

import propfan
from support import make_model, node, oracle, random_array, relative_error

pytestmark = pytest.mark.gpu


def branching_model(seed, count=60):
    """Layers of very different lengths, each on any earlier results; those that nothing reads are outputs."""
    random = np.random.default_rng(seed)
    nodes, constants, values, unread = [], {}, ["x"], set()
    for i in range(count):
        a, b = (values[max(0, len(values) - int(random.integers(1, 9)))] for _ in range(2))
        depth = int(random.choice([64, 64, 2048]))
        constants[f"up{i}"] = random_array(64, depth) / 8
        constants[f"down{i}"] = random_array(depth, 64) / np.float32(depth**0.5)
        nodes += [node("MatMul", f"{a} up{i}", f"h{i}"), node("Tanh", f"h{i}", f"t{i}")]
        nodes += [node("MatMul", f"t{i} down{i}", f"p{i}"), node(random.choice(["Max", "Mean"]), f"p{i} {b}", f"v{i}")]
        values.append(f"v{i}")
        unread = unread - {a, b} | {f"v{i}"}
    return make_model(nodes, {"x": (np.float32, ["n", 64])}, sorted(unread), constants)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_graph_gives_the_bits_of_plain_launches(seed, precision):
    model = branching_model(seed)
    engine = propfan.build(model, device="cuda", precision=precision, dims={"n": 200}, tuning="never")
    replaying = engine.make_context()
    # At the last size, memory is shared as in a chain.
    for rows in [200] * 6 + [1] * 4 + [0] * 3 + [20_000] * 3:
        inputs = {"x": random_array(rows, 64)}
        results = replaying.run(inputs)
        for name, first in engine.make_context().run(inputs).items():
            np.testing.assert_array_equal(results[name], first)
        if rows == 200:
            assert all(relative_error(results[name], right) < 1e-2 for name, right in oracle(model, inputs).items())


def test_recurrences_that_each_want_the_whole_gpu():
    nodes = [node("LSTM", f"x w{i} r{i}", f"y{i}", hidden_size=1024) for i in range(3)]
    shapes = {"w": (1, 4096, 16), "r": (1, 4096, 1024)}
    constants = {f"{name}{i}": random_array(*shape) / 32 for name, shape in shapes.items() for i in range(3)}
    inputs = {"x": random_array(20, 2, 16)}
    model = make_model(nodes, inputs, ["y0", "y1", "y2"], constants)
    context = propfan.build(model, device="cuda", tuning="never").make_context()
    expected = oracle(model, inputs)
    for _ in range(5):
        results = context.run(inputs)
        assert all(relative_error(results[name], right) < 1e-4 for name, right in expected.items())
