"""`x[a:b, c:d] = y` is exported as a ScatterND of every place in the box, and runs as plain movement."""

import numpy as np
import pytest

import propfan
from support import make_model, node, random_array
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["reference", "cpu", "emulator", "cuda"])

SHAPE = (6, 4, 12)


def assignment(ranges):
    """Of all the batch, and of these (start, limit, step) along the next axes. Its indices are PyTorch's."""
    rank = len(ranges) + 1
    constants = {"zero": 0, "one": 1, "column": [1]}
    nodes = [node("Shape", "x", "size"), node("Gather", "size zero", "n"), node("Range", "zero n one", "along0")]
    nodes.append(node("Shape", "u", "box", end=rank))
    for axis in range(rank):
        if axis > 0:
            constants[f"along{axis}"] = np.arange(*ranges[axis - 1])
        constants[f"others{axis}"] = [other for other in range(rank + 1) if other != axis]
        nodes.append(node("Unsqueeze", f"along{axis} others{axis}", f"placed{axis}"))
    nodes.append(node("Concat", "box column", "spread", axis=0))
    nodes += [node("Expand", f"placed{axis} spread", f"index{axis}") for axis in range(rank)]
    nodes += [node("Concat", [f"index{axis}" for axis in range(rank)], "indices", axis=-1)]
    nodes += [node("Neg", "x", "t"), node("ScatterND", "t indices u", "y")]
    sizes = [len(range(*bounds)) for bounds in ranges]
    ports = {"x": (np.float32, ["n", *SHAPE]), "u": (np.float32, ["n", *sizes, *SHAPE[len(ranges) :]])}
    return make_model(nodes, ports, {"y": ports["x"]}, constants), ports["u"][1][1:]


def build(device, model):
    return propfan.build(model, device=device, dims={"n": 3})


@pytest.mark.parametrize(
    ("ranges", "is_a_box"),
    [
        ([], True),
        ([(1, 6)], True),
        ([(2, 3), (0, 4), (3, 7)], True),
        ([(0, 6), (3, 4)], True),
        ([(1, 6, 2), (0, 4), (2, 12, 3)], True),
        ([(5, 6), (3, 4), (11, 12)], True),
        ([(0, 6), (0, 4), (0, 12, 5)], False),
        ([(4, 0, -1)], False),
        ([(0, 6), (-2, 1)], False),
    ],
    ids=str,
)
def test_a_box_is_no_scatter(device, ranges, is_a_box):
    model, shape = assignment(ranges)
    with use_device(device) as name:
        engine = build(name, model)
        for batch in (3, 1, 0):
            x, updates = random_array(batch, *SHAPE), random_array(batch, *shape)
            expected = -x
            expected[np.ix_(range(batch), *(range(*bounds) for bounds in ranges))] = updates
            np.testing.assert_array_equal(engine.run({"x": x, "u": updates})["y"], expected)
        if device != "reference":
            assert any(layer.kind == "Scatter" for layer in engine.layers) != is_a_box


@pytest.mark.parametrize("ranges", [[(3, 7)], [(0, 5), (2, 5)]], ids=str)
def test_a_box_that_sticks_out_is_an_error(device, ranges):
    model, shape = assignment(ranges)
    with use_device(device) as name, pytest.raises(propfan.Error, match="index"):
        build(name, model).run({"x": random_array(3, *SHAPE), "u": random_array(3, *shape)})


def test_a_chain_of_assignments_copies_little(device):
    places = [*range(70), 3, 90, 89]
    nodes = [node("ScatterND", f"t{i} at{i} u{i % 2}", f"t{i + 1}") for i in range(len(places))]
    inputs = {"t0": random_array(100, 8), "u0": random_array(1, 8), "u1": random_array(1, 8)}
    result = f"t{len(places)}"
    model = make_model(nodes, inputs, [result], {f"at{i}": [[place]] for i, place in enumerate(places)})
    expected = inputs["t0"].copy()
    for i, place in enumerate(places):
        expected[place] = inputs[f"u{i % 2}"]
    with use_device(device) as name:
        engine = propfan.build(model, device=name)
        np.testing.assert_array_equal(engine.run(inputs)[result], expected)
        assert len(engine.layers) < 15
