"""Integer products stay one node through the shared rewrites. A device without kernels for it must unwrap it."""

import numpy as np
import pytest

import propfan
from support import assert_close, make_model, node, random_array
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])


@pytest.mark.parametrize(
    ("op_type", "shape", "weights", "attributes"),
    [
        ("MatMulInteger", (2, 5, 1100), (1100, 19), {}),
        ("ConvInteger", (1, 6, 9, 8), (10, 6, 3, 3), {"pads": [1] * 4}),
        ("ConvInteger", (1, 6, 9, 8), (6, 1, 3, 3), {"group": 6}),
        ("ConvInteger", (1, 6, 9, 8), (4, 3, 2, 2), {"group": 2}),
    ],
)
def test_sums_are_exact(op_type, shape, weights, attributes, device):
    inputs = {"x": random_array(*shape, dtype=np.uint8) * 28, "zero": np.array(9, np.uint8)}
    constants = {"w": random_array(*weights, dtype=np.uint8) * 28, "w_zero": np.uint8(100)}
    model = make_model([node(op_type, "x w zero w_zero", "y", **attributes)], inputs, ["y"], constants)
    expected = propfan.build(model, device="reference").run(inputs)
    with use_device(device) as name:
        assert_close(propfan.build(model, device=name, tuning="never").run(inputs), expected, rtol=0, atol=0)
