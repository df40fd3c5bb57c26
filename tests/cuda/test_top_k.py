"""TopK on the GPU has three kernels, for short lines, for the first few of long ones, and for the rest."""

import numpy as np
import pytest

import propfan
from support import make_model, node, random_array

pytestmark = pytest.mark.gpu

SIZES = [(1, 1, 1), (301, 8, 2), (5, 128, 128), (3, 129, 1), (2, 256, 256), (2, 8400, 300), (1, 70001, 1024)]
SIZES += [(200, 300, 299), (2, 3000, 1025)]


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.uint32, np.int8])
def test_values_and_positions_are_those_of_a_stable_sort(dtype, largest):
    inputs = {"x": (dtype, ["lines", "length"]), "k": (np.int64, [1])}
    engine = propfan.build(
        make_model([node("TopK", "x k", "top at", largest=largest)], inputs, ["top", "at"]), device="cuda"
    )
    for lines, length, kept in SIZES:
        spread = (40 * random_array(lines, length)).astype(dtype if np.dtype(dtype).kind == "f" else int).astype(dtype)
        if np.dtype(dtype).kind == "f":
            spread[:, 1::97], spread[:, 2::89], spread[:, 3::5], spread[:, 4::5] = np.nan, -np.inf, 0.0, -0.0
        for x in (spread, np.ones_like(spread), random_array(lines, length, dtype=np.int8).astype(dtype)):
            keys = np.where(np.isnan(np.float64(x)), np.inf, np.float64(x))
            order = np.argsort(-keys if largest else keys, axis=1, kind="stable")[:, :kept]
            actual = engine.run({"x": x, "k": np.array([kept])})
            np.testing.assert_array_equal(actual["at"], order)
            np.testing.assert_array_equal(actual["top"], np.take_along_axis(x, order, 1))
