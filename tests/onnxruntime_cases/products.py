"""Products and convolutions with a fused activation or layout, and those whose weights come in blocks."""

import ml_dtypes
import numpy as np

from onnxruntime_cases.table import evaluate, in_half, real, reals, tokens, vary, whole, wholes
from support.operators import Dynamic

SLIDING = {
    "strided": {"strides": [2, 1], "pads": [1, 0, 2, 1], "kernel_shape": [3, 2]},
    "dilated": {"dilations": [1, 2]},
    "same": {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
}


def nhwc_conv(X, W, B=None, **attributes):
    return [np.moveaxis(evaluate("Conv", np.moveaxis(X, -1, 1), np.moveaxis(W, -1, 1), B, **attributes)[0], 1, -1)]


def convolutions():
    base = {"X": reals((2, 4, 6, 7), (1, 4, 5, 4)), "W": real(6, 4, 3, 2), "activation": "Relu"}
    parameters = {"Clip": [-1.0, 2.0], "HardSigmoid": [0.3, 0.4], "LeakyRelu": [0.3], "Sigmoid": None, "Tanh": None}
    changes = SLIDING | {name: {"activation": name, "activation_params": each} for name, each in parameters.items()}
    changes |= {
        "no activation": {"activation": None, "B": real(6)},
        "a sum": {"B": real(6), "Z": reals((2, 6, 4, 6), (1, 6, 3, 3))},
        "groups": {"W": real(6, 2, 3, 2), "group": 2},
        "one axis": {"X": reals((2, 4, 6), (1, 4, 5)), "W": real(6, 4, 3)},
    }
    last = {"X": reals((2, 6, 7, 4), (1, 5, 4, 4)), "W": real(6, 3, 2, 4), "expected": nhwc_conv}
    groups = {"groups": {"W": real(6, 3, 2, 2), "group": 2, "B": real(6)}}
    return vary("FusedConv", base, changes) + vary("NhwcConv", last, SLIDING | groups)


def gemm_fast_gelu(X, W, bias=None):
    return evaluate("FastGelu", X @ W, bias, domain="com.microsoft")


def matrices():
    base = {"A": reals((3, 8), (1, 8)), "B": real(8, 5), "activation": "Relu"}
    alpha, beta = {"activation_alpha": 0.3}, {"activation_beta": 0.4}
    parameters = dict.fromkeys(["Sigmoid", "Softplus", "Softsign", "Tanh"], {})  # noqa: RUF024
    parameters |= dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], alpha)
    parameters |= dict.fromkeys(["HardSigmoid", "ParametricSoftplus", "ScaledTanh"], alpha | beta)
    parameters["Selu"] = alpha | {"activation_gamma": 2.0}
    changes = {name: {"activation": name} | each for name, each in parameters.items()}
    flipped = {"A": reals((8, 3), (8, 1)), "B": real(5, 8), "transA": 1, "transB": 1, "alpha": 0.5}
    cases = vary("FusedGemm", base, changes | {"transposed": flipped | {"C": real(5), "beta": 2.0}})

    base = {"A": tokens(8), "B": real(8, 5)}
    changes = {"transposed": flipped, "a vector": {"B": real(8), "transB": 1}}
    cases += vary("TransposeMatMul", base, changes)
    second = reals((4, 2, 3, 4), (4, 1, 3, 4))
    changes |= {
        "batch second": {"A": second, "B": second, "transBatchA": 1, "transBatchB": 1},
        "batch second, transposed": {"A": second, "B": real(1, 3, 4, 5), "transBatchA": 1, "transA": 1},
    }
    cases += vary("FusedMatMul", base, changes)
    base = {"X": tokens(8), "W": real(8, 5), "expected": gemm_fast_gelu}
    return cases + vary("GemmFastGelu", base, {"bias": {"bias": real(5)}})


def packed(*shape):
    return whole(0, 256, *shape, dtype=np.uint8)


def n_bits():
    def weights(bits):
        return {"B": packed(6, 3, 4 * bits), "scales": real(6, 3) / 2**bits, "bits": bits}

    base = {"A": tokens(80), "K": 80, "N": 6, "block_size": 32} | weights(4) | {"bits": None}
    changes = {f"{bits} bits": weights(bits) | {"bias": real(6)} for bits in (2, 8)}
    changes |= {
        f"{bits} bits with zero points": weights(bits) | {"zero_points": packed(6, -(-3 * bits // 8))}
        for bits in (2, 4, 8)
    }
    changes |= {
        "flat parameters": {"scales": real(18) / 16, "zero_points": packed(12)},
        "real zero points": {"zero_points": 8 + real(6, 3)},
        "rows that name their blocks": {"A": tokens(96), "K": 96, "g_idx": whole(0, 3, 96)},
        "reordered rows": {"A": tokens(96), "K": 96, "g_idx": (np.argsort(real(96)) // 32).astype(np.int32)},
        "a vector": {"A": reals((80,)), "accuracy_level": 1, "weight_prepacked": 0},
        "weights as an input": {"B": Dynamic(packed(6, 3, 16), packed(6, 3, 16))},
        "left out": {"B": packed(0, 3, 16), "scales": real(0, 3), "bias": real(6)},
        "half": in_half(base),
        "prepacked": {"weight_prepacked": 2, "refused": "packed for one device"},
    }
    return vary("MatMulNBits", base, changes)


def backwards(A, B, absmax, transB, **attributes):
    """ONNX Runtime's kernel for the CPU transposes the weights even so."""
    identity = np.eye(attributes["K"], dtype=np.float32)
    return [A @ evaluate("MatMulBnb4", identity, B, absmax, domain="com.microsoft", **attributes)[0].T]


def bnb4():
    base = {"A": tokens(21), "B": packed(74), "absmax": real(10), "K": 21, "N": 7, "block_size": 16, "quant_type": 1}
    changes = {
        "fp4": {"quant_type": 0, "training_mode": 1},
        "backwards": {"A": tokens(7), "transB": 0, "expected": backwards},
    }
    return vary("MatMulBnb4", base, changes)


def tables():
    def indices(size):
        return wholes(-size, size, (2, 5), (1, 3), dtype=np.int64)

    def signed(*shape):
        return whole(-8, 8, *shape, dtype=ml_dtypes.int4)

    def unsigned(*shape):
        return whole(0, 16, *shape, dtype=ml_dtypes.uint4)

    base = {"data": signed(9, 40), "indices": indices(9), "scales": real(9, 3), "block_size": 16}
    cube = {"data": signed(20, 9, 4), "scales": real(2, 9, 4), "zero_points": signed(2, 9, 4), "quantize_axis": 0}
    small_floats = {"data": real(9, 40, dtype=ml_dtypes.float8_e4m3fn)}
    changes = {
        "zero points": {"zero_points": signed(9, 3), "indices": wholes(0, 9, (4,), (1,))},
        "unsigned": {"data": unsigned(9, 40)},
        "unsigned with zero points": {"data": unsigned(9, 40), "zero_points": unsigned(9, 3)},
        "an odd width": {"data": signed(9, 33)},
        "one index": {"indices": Dynamic(3, -1)},
        "out of range": {"indices": Dynamic([9, 0, -10], [2**40])},
        "default block": {"block_size": None, "scales": real(9, 1)},
        "along the blocks": {"gather_axis": -1, "indices": indices(40), "zero_points": signed(9, 3)},
        "blocks before the gathered axis": cube | {"gather_axis": 1},
        "blocks of rows": cube | {"indices": indices(20)},
        "half": in_half(base),
        "small floats": small_floats,
        "small floats with one scale": small_floats | {"block_size": 0, "scales": real(1, 1)},
    }
    for bits in (2, 4, 8):
        changes[f"{bits} bits in bytes"] = in_bytes = {"data": packed(9, 5 * bits), "bits": bits}
        changes[f"{bits} bits with zero points"] = in_bytes | {"zero_points": packed(9, -(-3 * bits // 8))}
    return vary("GatherBlockQuantized", base, changes)


CASES = convolutions() + matrices() + n_bits() + bnb4() + tables()
