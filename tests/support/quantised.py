"""Models whose weights are quantised."""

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


def dynamic_projections(by_column):
    """Three products of one value, cut into heads, as ONNX Runtime's dynamic quantiser writes attention's."""
    nodes, constants = [node("DynamicQuantizeLinear", "x", "codes step zero")], {"heads": np.array([0, 0, -1, 16])}
    for name, width in [("q", 64), ("k", 32), ("v", 48)]:
        generator = np.random.default_rng(width)
        constants[f"{name}_w"] = generator.integers(-127, 128, (64, width), np.int8)
        constants[f"{name}_s"] = generator.uniform(1e-3, 2e-3, width if by_column else ()).astype(np.float32)
        constants[f"{name}_b"] = generator.standard_normal(width, np.float32)
        nodes += [
            node("MatMulInteger", f"codes {name}_w zero", f"{name}_sums"),
            node("Cast", f"{name}_sums", f"{name}_real", to=1),
            node("Mul", f"step {name}_s", f"{name}_factor"),
            node("Mul", f"{name}_real {name}_factor", f"{name}_scaled"),
            node("Add", f"{name}_b {name}_scaled", f"{name}_rows"),
            node("Reshape", f"{name}_rows heads", name),
        ]
    return make_model(nodes, {"x": (np.float32, ["batch", "length", 64])}, ["q", "k", "v"], constants)
