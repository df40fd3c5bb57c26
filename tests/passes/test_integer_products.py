"""Integer products stay one node through the shared rewrites. A device without kernels for it must unwrap it."""

import numpy as np
import pytest

import propfan
from support import assert_close, make_model, node, random_array
from support.emulator import use_device
from support.quantised import dynamic_projections

pytestmark = pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])


@pytest.mark.parametrize(
    ("op_type", "shape", "weights", "attributes"),
    [
        ("MatMulInteger", (2, 5, 1100), (1100, 19), {}),
        ("ConvInteger", (1, 6, 9, 8), (10, 6, 3, 3), {"pads": [1] * 4}),
        ("ConvInteger", (1, 6, 9, 8), (6, 1, 3, 3), {"group": 6}),
        ("ConvInteger", (1, 6, 9, 8), (4, 3, 2, 2), {"group": 2}),
        ("MatMulInteger", (70, 4096), (4096, 64), {}),
        ("ConvInteger", (1, 256, 7, 7), (32, 256, 3, 3), {"pads": [1] * 4}),
        ("ConvInteger", (1, 32, 12, 12), (32, 32, 3, 3), {"pads": [1] * 4}),
        ("ConvInteger", (2, 3, 21, 20), (16, 3, 7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
    ],
)
def test_sums_are_exact(op_type, shape, weights, attributes, device):
    inputs = {"x": random_array(*shape, dtype=np.uint8) * 28, "zero": np.array(9, np.uint8)}
    constants = {"w": random_array(*weights, dtype=np.uint8) * 28, "w_zero": np.uint8(100)}
    model = make_model([node(op_type, "x w zero w_zero", "y", **attributes)], inputs, ["y"], constants)
    expected = propfan.build(model, device="reference").run(inputs)
    with use_device(device) as name:
        assert_close(propfan.build(model, device=name, tuning="never").run(inputs), expected, rtol=0, atol=0)


def test_the_largest_sums_are_exact(device):
    """Odd products that add up to just under 2^24 in each run, which any rounding would spoil."""
    inputs = {"x": np.full((70, 2048), 255, np.uint8)}
    weights = np.broadcast_to(np.where(np.arange(64) % 2, 127, -127).astype(np.int8), (2048, 64)).copy()
    weights[::7] += 1 - 2 * (weights[::7] > 0).astype(np.int8)
    model = make_model([node("MatMulInteger", "x w", "y")], inputs, ["y"], {"w": weights})
    with use_device(device) as name:
        sums = propfan.build(model, device=name).run(inputs)["y"]
    np.testing.assert_array_equal(sums, inputs["x"].astype(np.int32) @ weights.astype(np.int32))


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("shift", [0, 9, -9])
def test_projections_of_one_dynamically_quantised_value(by_column, shift, device):
    model, inputs = dynamic_projections(by_column), {"x": random_array(2, 5, 64) + shift}
    expected = propfan.build(model, device="reference").run(inputs)
    with use_device(device) as name:
        assert_close(propfan.build(model, device=name, tuning="never").run(inputs), expected, rtol=1e-5, atol=1e-5)
