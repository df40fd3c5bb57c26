"""Operators on 8-bit codes. Signed weights have 7 bits, or ONNX Runtime's sums saturate on some processors."""

import ml_dtypes
import numpy as np

from onnxruntime_cases.products import SLIDING
from onnxruntime_cases.table import evaluate, int32s, real, reals, tokens, vary, whole, wholes

IMAGES = (2, 4, 6, 7), (1, 4, 5, 4)


def codes(*shapes, dtype=np.uint8):
    return wholes(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shapes, dtype=dtype)


def weights(*shape, dtype=np.uint8):
    return whole(*((0, 256) if dtype == np.uint8 else (-64, 64)), *shape, dtype=dtype)


def encoding(name, scale, dtype=np.uint8):
    zero_point = whole(-20, 20) + (128 if dtype == np.uint8 else 0)
    return {f"{name}_scale": np.float32(scale), f"{name}_zero_point": zero_point.astype(dtype)}


def in_both_types(operator, make, changes=None, optional=""):
    """`make` gives the base for a type of codes. `optional` names the zero points that may be left out."""
    changes = {"signed": make(np.int8)} | (changes or {})
    if optional:
        changes["no zero points"] = make(np.int8) | {f"{name}_zero_point": None for name in optional.split()}
    return vary(operator, make(np.uint8) | {"steps": 1}, changes)


def unary(x, y, y_scale=0.02137, data="X", **attributes):
    def make(dtype):
        return {data: codes(*IMAGES, dtype=dtype)} | encoding(x, 0.03, dtype) | encoding(y, y_scale, dtype) | attributes

    return make


def reduce_mean(data, data_scale, data_zero_point, reduced_scale, reduced_zero_point, axes, keepdims):
    mean = evaluate("DequantizeLinear", data, data_scale, data_zero_point)[0].mean(tuple(axes), keepdims=keepdims == 1)
    return evaluate("QuantizeLinear", mean, reduced_scale, reduced_zero_point)


def element_wise():
    def binary(dtype):
        operands = {"A": codes(*IMAGES, dtype=dtype), "B": codes((4, 1, 7), (1, 1, 1), dtype=dtype)}
        return operands | encoding("A", 0.03, dtype) | encoding("B", 0.011, dtype) | encoding("C", 0.037, dtype)

    def where(dtype):
        operands = {"X": codes(*IMAGES, dtype=dtype), "Y": codes((7,), (1,), dtype=dtype)}
        operands["condition"] = wholes(0, 2, (6, 1), (5, 4), dtype=bool)
        return operands | encoding("x", 0.03, dtype) | encoding("y", 0.011, dtype) | encoding("z", 0.023, dtype)

    def concat(dtype):
        parts = [(codes(*IMAGES, dtype=dtype), *encoding("", scale, dtype).values()) for scale in (0.03, 0.011)]
        return encoding("Y", 0.023, dtype) | {"inputs": parts[0] + parts[1], "axis": -3}

    def softmax(dtype):
        operands = {"X": codes(*IMAGES, dtype=dtype), "X_scale": np.float32(0.02), "x_zero_point": dtype(3)}
        return operands | {"y_scale": np.float32(1 / 256), "y_zero_point": dtype(np.iinfo(dtype).min), "opset": 13}

    axes = {"axis": {"axis": 1}, "before opset 13": {"opset": 11, "axis": 2}, "default before 13": {"opset": 11}}
    axes["a scale of no whole fraction"] = {"y_scale": np.float32(0.021)}
    return [
        *in_both_types("QLinearAdd", binary, optional="C"),
        *in_both_types("QLinearMul", binary, optional="C"),
        *in_both_types("QLinearSigmoid", unary("X", "Y", 0.009), optional="X Y"),
        *in_both_types("QLinearLeakyRelu", unary("X", "Y"), {"alpha": {"alpha": 0.3}}, optional="X Y"),
        *in_both_types("QLinearWhere", where),
        *in_both_types("QLinearConcat", concat),
        *in_both_types("QLinearSoftmax", softmax, axes, optional="x"),
    ]


def pools():
    last = {"channels last": {"channels_last": 1}}
    sliding = {label: change for label, change in SLIDING.items() if label != "dilated"}
    ceiling = {"ceil_mode": 1, "strides": [2, 2]}
    counted = {"count_include_pad": 1, "pads": [1, 1, 1, 0]}
    changes = sliding | last | {"ceiling": ceiling, "counted": counted, "counted ceiling": counted | ceiling}
    changes |= {"ceiling counted with no pads": ceiling | {"count_include_pad": 1}}
    changes |= {"counted same": SLIDING["same"] | {"count_include_pad": 1}}
    mean = unary("data", "reduced", data="data", axes=[1, -1], keepdims=0, expected=reduce_mean)
    return [
        *in_both_types("QLinearAveragePool", unary("x", "y", kernel_shape=[3, 2]), changes, optional="y"),
        *in_both_types("QLinearGlobalAveragePool", unary("x", "y"), last),
        *in_both_types("QLinearReduceMean", mean, {"kept": {"keepdims": 1}}),
        *in_both_types(
            "NhwcMaxPool",
            lambda dtype: {"x": codes(*IMAGES, dtype=dtype), "kernel_shape": [3, 2]},
            SLIDING | {"ceiling": ceiling},
        ),
    ]


def conversions():
    along = {"axis": 2, "x_scale": abs(real(8))}
    changes = {"along an axis": along | {"x_zero_point": weights(8)}, "no zero point": {"x_zero_point": None}}
    for dtype in (np.int8, np.int16, np.uint16):
        changes[dtype.__name__] = {"x": codes((2, 5), (1, 3), dtype=dtype), "x_zero_point": dtype(3)}
    changes["int32"] = {"x": wholes(-99999, 99999, (3,), (4,)), "x_zero_point": None}
    changes["int4"] = {"x": whole(-8, 8, 3, 5, dtype=ml_dtypes.int4), "x_zero_point": ml_dtypes.int4(-2)}
    changes["int4"]["x_scale"] = reals((), ())
    cases = vary("DequantizeLinear", {"x": codes((2, 5, 8), (1, 3, 8))} | encoding("x", 0.03), changes)
    changes = {dtype.__name__: {"y_zero_point": dtype(3)} for dtype in (np.int8, np.int16, np.uint16)}
    changes["along an axis"] = {"axis": -1, "y_scale": abs(real(8)) / 20, "y_zero_point": weights(8)}
    changes["no zero point"] = {"y_zero_point": None}
    return cases + vary("QuantizeLinear", {"x": tokens(8)} | encoding("y", 0.013), changes)


def products():
    def convolution(dtype):
        operands = {"x": codes(*IMAGES, dtype=dtype), "w": weights(6, 4, 3, 2, dtype=dtype)}
        return operands | encoding("x", 0.03, dtype) | encoding("w", 0.01, dtype) | encoding("y", 0.3, dtype)

    changes = SLIDING | {
        "channels last": {"channels_last": 1, "x": codes((2, 6, 7, 4), (1, 5, 4, 4)), "pads": [1, 1, 1, 1]},
        "by channel": {"w_scale": abs(real(6)) / 99, "w_zero_point": np.full(6, 120, np.uint8)},
        "groups": {"w": weights(6, 2, 3, 2), "group": 2, "B": whole(-9999, 9999, 6)},
    }
    cases = in_both_types("QLinearConv", convolution, changes)

    right = {"B": weights(8, 6)} | encoding("b", 0.01)
    changes = {
        "by column": {"b_scale": abs(real(6)) / 99, "b_zero_point": weights(6)},
        "signed weights": {"B": weights(8, 6, dtype=np.int8), "b_zero_point": np.int8(0)},
    }
    gemm = {
        "transposed": {"A": codes((8, 3), (8, 1)), "B": weights(6, 8), "transA": 1, "transB": 1},
        "bias": {"C": whole(-9999, 9999, 6), "alpha": 0.5},
        "codes": encoding("y", 0.1) | {"steps": 1},
    }
    cases += vary("QGemm", {"A": codes((3, 8), (1, 8))} | encoding("a", 0.03) | right, changes | gemm)
    changes |= {
        "bias and no zero point": {"bias": real(6), "b_zero_point": None},
        "a batch of weights": {"B": weights(2, 8, 6), "b_scale": real(2, 1, 6) / 99, "b_zero_point": weights(2, 1, 6)},
    }
    cases += vary("DynamicQuantizeMatMul", {"A": tokens(8)} | right, changes)
    changes |= {
        "signed": {"A": codes((2, 5, 8), (1, 3, 8), dtype=np.int8), "a_zero_point": None} | changes["signed weights"],
        "a scale for each row": {"a_scale": reals((2, 5, 1), (1, 3, 1))},
        "scales that changed places": {"a_scale": real(6) / 99},
    }
    return cases + vary(
        "MatMulIntegerToFloat", {"A": codes((2, 5, 8), (1, 3, 8))} | encoding("a", 0.03) | right, changes
    )


def lstm():
    def matrices(directions, dtype=np.int8, columns=()):
        given = {"W": weights(directions, 6, 32, dtype=dtype), "R": weights(directions, 8, 32, dtype=dtype)}
        for name in "WR":
            given[f"{name}_scale"] = (1 + abs(real(directions, *columns))) / (300 if dtype == np.int8 else 600)
            given[f"{name}_zero_point"] = np.full((directions, *columns), 0 if dtype == np.int8 else 120, dtype)
        return given

    # The tolerance is for the hidden state, which ONNX Runtime rounds to 8 bits at each step.
    base = matrices(1) | {"X": reals((7, 2, 6), (3, 1, 6)), "hidden_size": 8, "tolerance": 5e-3}
    states = {name: wholes(-1, 2, (2, 2, 8), (2, 1, 8), dtype=np.float32) for name in ("initial_h", "initial_c")}
    changes = {
        "unsigned": matrices(1, np.uint8),
        "by column": matrices(1, columns=[32]) | {"direction": "reverse"},
        "everything": matrices(2) | states | {"direction": "bidirectional", "B": real(2, 64), "P": real(2, 24)},
        "lengths": matrices(2) | {"direction": "bidirectional", "sequence_lens": int32s([7, 4], [3])},
        "coupled and clipped": {"input_forget": 1, "clip": 0.5},
        "activations": {"activations": ["HardSigmoid", "Tanh", "Softsign"]}
        | {"activation_alpha": [0.3], "activation_beta": [0.4]},
        "one step": {"X": reals((1, 2, 6), (1, 1, 6)), "tolerance": 1e-5},
    }
    return vary("DynamicQuantizeLSTM", base | {"outputs": ["Y_h", "Y_c"]}, changes)


CASES = element_wise() + pools() + conversions() + products() + lstm()
