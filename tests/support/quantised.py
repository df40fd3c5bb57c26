"""Models whose weights are quantised by blocks."""

import numpy as np

from support.models import make_model, node, random_array
from support.operators import integers

MICROSOFT = {"domain": "com.microsoft"}
OPSETS = {"": 21, "com.microsoft": 1}
ROWS = (1, 2, 3, 15, 70)


def packed(*shape):
    return integers(0, 256, *shape, dtype=np.uint8)


def n_bits(x, y, depth, width, bits=4, block=32, zero_points=None, bias=False, dtype=np.float32, gain=1, level=0):
    """A MatMulNBits and its constants. `zero_points` is None, "packed" or "real"."""
    blocks = -(-depth // block)
    constants = {"w": packed(width, blocks, block * bits // 8)}
    constants["s"] = (random_array(width, blocks) * gain * 4 / 2**bits / depth**0.5).astype(dtype)
    if zero_points == "packed":
        constants["z"] = packed(width, -(-blocks * bits // 8))
    if zero_points == "real":
        constants["z"] = random_array(width, blocks, dtype=dtype) + 2 ** (bits - 1)
    if bias:
        constants["b"] = random_array(width, dtype=dtype)
    inputs = [x, *(f"{y}_{part}" if part in constants else "" for part in "wszgb")]
    product = node(
        "MatMulNBits", inputs, y, K=depth, N=width, bits=bits, block_size=block, accuracy_level=level, **MICROSOFT
    )
    return product, {f"{y}_{part}": array for part, array in constants.items()}


def n_bits_model(depth, width, dtype=np.float32, **options):
    """From `x` [1, rows, depth] to `y`, with a bias."""
    product, constants = n_bits("x", "y", depth, width, bias=True, dtype=dtype, **options)
    inputs, outputs = {"x": (dtype, [1, "rows", depth])}, {"y": (dtype, [1, "rows", width])}
    return make_model([product], inputs, outputs, constants, OPSETS)
