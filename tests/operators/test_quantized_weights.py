"""Quantised weights of a real size stay as small in an engine file as in the model, and no run decodes them whole."""

import ml_dtypes
import numpy as np
import pytest

import propfan
from support import make_model, node, oracle, random_array, relative_error
from support.operators import integers

SIZE = 768
BLOCKS = SIZE // 32
MICROSOFT = {"domain": "com.microsoft"}


def packed(*shape):
    return integers(0, 256, *shape, dtype=np.uint8)


def nibbles(*shape):
    return integers(-8, 8, *shape, dtype=ml_dtypes.int4)


def n_bits(bits, reordered=False):
    constants = {"w": packed(SIZE, BLOCKS, 4 * bits), "s": random_array(SIZE, BLOCKS)}
    if reordered:
        constants["g"] = (np.argsort(random_array(SIZE)) // 32).astype(np.int32)
    inputs = ["x", "w", "s", "", "g" if reordered else ""]
    product = node("MatMulNBits", inputs, "y", K=SIZE, N=SIZE, bits=bits, block_size=32, **MICROSOFT)
    return [product], constants, random_array(2, SIZE)


def bnb4():
    product = node("MatMulBnb4", "x w s", "y", K=SIZE, N=SIZE, quant_type=1, block_size=32, **MICROSOFT)
    return [product], {"w": packed(SIZE * SIZE // 2), "s": random_array(SIZE * BLOCKS)}, random_array(2, SIZE)


def dequantised_blocks():
    nodes = [node("DequantizeLinear", "w s", "real", axis=0, block_size=40), node("MatMul", "x real", "y")]
    return nodes, {"w": nibbles(SIZE, SIZE), "s": random_array(20, SIZE)}, random_array(2, SIZE)


def table(codes):
    lookup = node("GatherBlockQuantized", "w x s", "y", block_size=32, **MICROSOFT)
    return [lookup], {"w": codes, "s": random_array(SIZE, BLOCKS)}, integers(0, SIZE, 2)


def lstm():
    layer = node("DynamicQuantizeLSTM", ["x", "w", "r", *[""] * 5, *"szsz"], "y", hidden_size=SIZE // 2, **MICROSOFT)
    constants = {name: packed(1, SIZE // 2, 2 * SIZE) for name in "wr"}
    return [layer], constants | {"s": np.float32([3e-4]), "z": np.uint8([128])}, random_array(6, 1, SIZE // 2)


MODELS = {
    "2 bits": lambda: n_bits(2),
    "4 bits": lambda: n_bits(4),
    "reordered rows": lambda: n_bits(4, reordered=True),
    "nf4": bnb4,
    "dequantised blocks": dequantised_blocks,
    "table of int4": lambda: table(nibbles(SIZE, SIZE)),
    "table of bytes": lambda: table(packed(SIZE, SIZE // 2)),
    "lstm": lstm,
}


@pytest.mark.parametrize("kind", MODELS)
def test_weights_stay_small_and_are_decoded_at_most_once(kind, tmp_path):
    nodes, constants, x = MODELS[kind]()
    model = make_model(nodes, {"x": x}, ["y"], constants, {"": 21, "com.microsoft": 1})
    path = tmp_path / "model.engine"
    propfan.build(model, device="cpu").save(path)
    assert path.stat().st_size < 1.15 * model.ByteSize()
    engine = propfan.load(path, device="cpu", threads=2)  # each has scratch memory of its own
    assert relative_error(engine.run({"x": x})["y"], oracle(model, {"x": x})["y"]) < (5e-3 if kind == "lstm" else 1e-5)
    assert engine.scratch_bytes({"x": x.shape}) < SIZE * SIZE // 2
