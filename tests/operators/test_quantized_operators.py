"""Quantisation, and the products of quantised values."""

import functools

import numpy as np
import pytest

from support import check, make_model, node, random_array
from support.operators import Dynamic, check_operator, integers, randoms, run_operator


def test_padding_of_a_quantised_convolution_is_real_zero(device):
    constants = {
        "x_scale": np.float32(1 / 32),
        "x_zero": np.uint8(131),
        "w": integers(-127, 128, 4, 3, 3, 3, dtype=np.int8),
        "w_scale": np.array([1, 2, 4, 8], np.float32) / 1024,
        "w_zero": np.zeros(4, np.int8),
        "b": integers(-3000, 3000, 4, dtype=np.int32),
        "b_scale": np.array([1, 2, 4, 8], np.float32) / 1024 / 32,
        "y_scale": np.float32(1 / 16),
        "y_zero": np.uint8(90),
    }
    nodes = [
        node("QuantizeLinear", "x x_scale x_zero", "codes"),
        node("DequantizeLinear", "codes x_scale x_zero", "real_x"),
        node("DequantizeLinear", "w w_scale w_zero", "real_w", axis=0),
        node("DequantizeLinear", "b b_scale", "real_b", axis=0),
        node("Conv", "real_x real_w real_b", "sums", pads=[1, 2, 2, 1]),
        node("QuantizeLinear", "sums y_scale y_zero", "y"),
    ]
    # The scales are powers of two, so every sum is exact in any order and the codes must be equal.
    model = make_model(nodes, {"x": (np.float32, ["N", 3, "H", "W"])}, ["y"], constants)
    check(model, {"x": random_array(2, 3, 5, 4)}, device)


@pytest.mark.parametrize(
    ("zero", "expected"),
    [(np.uint8(3), [3, 5, 5, 1, 255, 0, 255, 0]), (np.int8(-3), [-3, -1, -1, -5, 127, -128, 127, -128])],
)
def test_quantising_rounds_to_even_before_the_zero_point_and_saturates(device, zero, expected):
    x = np.array([1, 3, 5, -3, 1e12, -1e12, np.inf, -np.inf], np.float32)
    assert run_operator(device, "QuantizeLinear", Dynamic(x), np.float32(2), zero)[0].tolist() == expected


def test_blocks_that_do_not_divide_the_axis(device):
    codes, scales = randoms((2, 7), (3, 9), dtype=np.int8), randoms((2, 2), (3, 3))
    check_operator(device, "DequantizeLinear", codes, scales, randoms((2, 2), (3, 3), dtype=np.int8), block_size=4)


def test_dynamic_quantisation_also_of_zeros(device):
    x = Dynamic(np.linspace(-1, 2.1, 17, dtype=np.float32), np.zeros(4, np.float32), np.float32([-5, -1.3]))
    check_operator(device, "DynamicQuantizeLinear", x, outputs=3)


def test_integer_products_are_exact_beyond_float32(device):
    a = Dynamic(integers(200, 256, 2, 3, 2000, dtype=np.uint8), integers(200, 256, 1, 5, 2000, dtype=np.uint8))
    b, b_zero = integers(100, 128, 2000, 4, dtype=np.int8), np.array([-128, -100, 0, 7], np.int8)

    def expected(a):
        return (a.astype(np.int32) - 3) @ (b.astype(np.int32) - b_zero)

    check_operator(device, "MatMulInteger", a, b, np.uint8(3), b_zero, using=expected)


@pytest.mark.parametrize("weights_vary", [False, True])
def test_integer_products_are_exact_at_the_largest_values(device, weights_vary):
    a, b = np.full((2, 1031), 255, np.uint8), np.full((1031, 3), 127, np.int8)
    a[1, ::2], b[::3, 1] = 254, -128
    expected = a.astype(np.int32) @ (b.astype(np.int32) + 128)
    operands = Dynamic(a), Dynamic(b) if weights_vary else b, Dynamic(np.uint8(0)), np.int8(-128)
    check_operator(device, "MatMulInteger", *operands, using=lambda *_: expected)


@pytest.mark.parametrize(("channels", "group"), [(96, 1), (1, 96)])
@pytest.mark.parametrize("attributes", [{"pads": [1, 1, 1, 1]}, {"strides": [2, 1], "dilations": [1, 2]}])
def test_deep_and_depthwise_integer_convolutions_are_exact(device, channels, group, attributes):
    x = Dynamic(integers(200, 256, 1, 96, 9, 8, dtype=np.uint8), integers(0, 256, 2, 96, 4, 5, dtype=np.uint8))
    weights = integers(200, 256, 96, channels, 3, 3, dtype=np.uint8)
    check_operator(device, "ConvInteger", x, weights, np.uint8(3), np.uint8(1), group=group, **attributes)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((8, 24, 128), {"group": 2, "pads": [64, 63]}),
        ((80, 24, 70), {"group": 2, "strides": [3], "dilations": [2], "pads": [5, 0]}),
        ((16, 48, 24, 3), {"pads": [1, 1, 0, 2]}),
        ((48, 1, 67), {"group": 48}),
    ],
)
def test_grouped_and_long_integer_convolutions_are_exact(device, shape, attributes):
    sizes = [(150,), (161,)] if len(shape) == 3 else [(30, 9), (24, 4)]
    x = Dynamic(*(integers(200, 256, 1 + i, 48, *size, dtype=np.uint8) for i, size in enumerate(sizes)))
    weights = integers(200, 256, *shape, dtype=np.uint8)
    check_operator(device, "ConvInteger", x, weights, np.uint8(3), np.uint8(1), **attributes)


def test_integer_convolution(device):
    x = Dynamic(integers(0, 256, 1, 4, 5, 6, dtype=np.uint8), integers(0, 256, 2, 4, 3, 3, dtype=np.uint8))
    weights = integers(0, 256, 6, 2, 3, 2, dtype=np.uint8)
    check_operator(device, "ConvInteger", x, weights, np.uint8(99), np.uint8(7), group=2, pads=[1, 0, 1, 1])


def test_qlinear_convolution_with_a_scale_for_each_channel(device):
    x = Dynamic(integers(0, 256, 1, 2, 5, 6, dtype=np.uint8), integers(0, 256, 2, 2, 3, 3, dtype=np.uint8))
    weights = integers(0, 256, 3, 2, 2, 2, dtype=np.uint8), np.float32([1, 2, 4]) / 512, np.full(3, 120, np.uint8)
    result = np.float32(0.5), np.uint8(101), integers(-999, 999, 3, dtype=np.int32)
    check_operator(device, "QLinearConv", x, np.float32(0.25), np.uint8(99), *weights, *result, pads=[1, 1, 1, 1])


def codes(*shapes):
    return Dynamic(*(integers(0, 256, *shape, dtype=np.uint8) for shape in shapes))


def coded(scale, zero):
    """Codes with their scale and zero point."""
    return codes((1, 3, 5, 3), (2, 3, 1, 7)), np.float32(scale), np.uint8(zero)


@pytest.mark.parametrize(
    ("op_type", "count", "attributes"),
    [
        ("QLinearAdd", 2, {}),
        ("QLinearMul", 2, {}),
        ("QLinearSigmoid", 1, {}),
        ("QLinearLeakyRelu", 1, {"alpha": 0.25}),
        ("QLinearGlobalAveragePool", 1, {"channels_last": 0}),
        ("QLinearGlobalAveragePool", 1, {"channels_last": 1}),
        ("QLinearConcat", 2, {"axis": 1}),
    ],
)
def test_onnx_runtimes_operators_on_codes(device, op_type, count, attributes):
    # ONNX Runtime adds the zero point before it rounds, which moves ties unless the zero point is even.
    inputs, result = (coded(1 / 32, 120) + coded(1 / 64, 99))[: 3 * count], (np.float32(1 / 32), np.uint8(76))
    operands = result + inputs if op_type == "QLinearConcat" else inputs + result
    check_operator(device, op_type, *operands, domain="com.microsoft", **attributes)


def test_onnx_runtimes_products(device):
    check_product = functools.partial(check_operator, device, domain="com.microsoft")
    a, b = codes((3, 20), (1, 20)), integers(0, 256, 20, 20, dtype=np.uint8)
    scale, scales, zero, bias = np.float32(1 / 64), np.float32([1, 2] * 10) / 256, np.uint8(120), random_array(20)
    zeros = np.full(20, zero)
    check_product("MatMulIntegerToFloat", a, b, scale, scales, zero, zeros, bias)
    check_product("DynamicQuantizeMatMul", randoms((3, 20), (1, 20)), b, scales, zeros, bias)
    gemm = a, scale, zero, b, scales, zeros, integers(-999, 999, 20, dtype=np.int32)
    check_product("QGemm", *gemm, transB=1, alpha=0.5)
    check_product("QGemm", *gemm, np.float32(1 / 16), zero)
