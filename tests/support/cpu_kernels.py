"""Compares the CPU's kernels with the reference device."""

import numpy as np

import propfan
from support import assert_close, make_model, node, node_model, random_array


def compare(model, *runs, tactic=None, tolerance=2e-5, **options):
    """Also checks that the number of threads changes no bit. `tolerance` is relative to the largest result."""
    reference = propfan.build(model, device="reference")
    one, three = (propfan.build(model, device="cpu", threads=count, tuning="never", **options) for count in (1, 3))
    for inputs in runs:
        actual = three.run(inputs)
        assert_close(actual, one.run(inputs), rtol=0, atol=0)
        for name, expected in reference.run(inputs).items():
            values = np.abs(expected.astype(np.float64))
            assert_close(actual[name], expected, 0, tolerance * values[np.isfinite(values)].max(initial=0), name)
    if tactic is not None:
        assert tactic in [layer.tactic for layer in three.layers]
    return three


def compare_node(op_type, inputs, constants=None, tactic=None, opset=21, **attributes):
    return compare(node_model(op_type, inputs, constants=constants, opset=opset, **attributes), inputs, tactic=tactic)


def kinds(engine):
    return [layer.kind for layer in engine.layers]


def conv_model(x, weights, activation="Relu", constant=True, **attributes):
    """A convolution with a bias, a residual and an activation, and its inputs."""
    parameters = {"w": weights, "b": random_array(len(weights))}
    plain = node_model("Conv", {"x": x}, constants=parameters, **attributes)
    shape = [size.dim_value for size in plain.graph.output[0].type.tensor_type.shape.dim]
    inputs = {"x": x, "r": random_array(*shape)} | ({} if constant else parameters)
    nodes = [node("Conv", "x w b", "p", **attributes), node("Add", "p r", "s"), node(activation, "s", "y")]
    return make_model(nodes, inputs, ["y"], parameters if constant else None), inputs
