"""The GPU computes convolutions of awkward shapes as dense products, with the model's results at every size."""

import re

import numpy as np
import pytest

import propfan
from support import make_model, node, oracle, random_array, relative_error
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"])

FP16_ERROR = 1.5e-3


def check(device, nodes, shape, weights, constants=None):
    """Runs an FP16 engine at two sizes and with infinities, and returns the shapes of its products' weights."""
    constants = {"w": random_array(*weights) / np.float32(np.sqrt(np.prod(weights[1:])))} | (constants or {})
    sizes = ["n", shape[1], *"abc"[: len(shape) - 2]]
    model = make_model(nodes, {"x": (np.float32, sizes)}, ["y"], constants)
    x = random_array(*shape)
    other = random_array(shape[0] + 1, shape[1], *(size + 1 + i for i, size in enumerate(shape[2:])))
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision="fp16", shapes={"x": shape})
        for inputs in ({"x": x}, {"x": other}):
            assert relative_error(engine.run(inputs)["y"], oracle(model, inputs)["y"]) < FP16_ERROR
        x[0, -1, *(size // 2 for size in shape[2:])] = np.inf
        x[-1, 0, *(size // 4 * 2 for size in shape[2:])] = np.inf if shape[0] > 1 else 0  # another phase of a stride
        expected, y = oracle(model, {"x": x})["y"], engine.run({"x": x})["y"]
        np.testing.assert_array_equal(np.isfinite(y), np.isfinite(expected))
        assert not (np.isnan(y) & ~np.isnan(expected)).any()
        products = [layer for layer in engine.layers if layer.kind in ("Conv", "MatMul")]
    return sorted(tuple(map(int, re.search(r"by \[(.*?)\]", layer.detail)[1].split(","))) for layer in products)


@pytest.mark.parametrize(
    ("x", "weights", "attributes", "products"),
    [
        ((1, 16, 5, 6), (16, 8, 2, 2), {"strides": [2, 2]}, [(32, 1, 1, 16)]),
        ((2, 16, 5, 6), (16, 3, 4, 4), {"strides": [2, 2], "pads": [1] * 4}, [(12, 2, 2, 16)]),
        ((1, 16, 21), (16, 8, 16), {"strides": [8], "pads": [4, 4]}, [(64, 2, 16)]),
        ((1, 16, 21), (16, 8, 11), {"strides": [5], "pads": [3, 3]}, [(8, 3, 16), (32, 2, 16)]),
        ((1, 8, 3, 4, 5), (8, 4, 2, 2, 2), {"strides": [2, 2, 2]}, [(32, 1, 1, 8)]),
        ((1, 8, 7, 6), (8, 8, 3, 3), {"pads": [1, 0, 1, 2]}, [(8, 3, 3, 8)]),
        (
            (1, 8, 5, 6),
            (8, 8, 3, 3),
            {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]},
            [(8, 1, 1, 8), (8, 1, 2, 8), (8, 2, 1, 8), (8, 2, 2, 8)],
        ),
        ((2, 6, 7, 7), (6, 4, 2, 6), {"strides": [3, 3], "group": 2, "output_padding": [1, 2]}, [(48, 1, 2, 3)]),
        ((1, 8, 9, 9), (8, 8, 2, 4), {"strides": [2, 2], "pads": [5, 6, 4, 3]}, [(32, 1, 2, 8)]),
        ((1, 8, 9, 9), (8, 8, 3, 3), {"strides": [2, 2], "dilations": [2, 1]}, [(8, 3, 3, 8)]),
        ((1, 8, 9), (8, 1, 4), {"strides": [2], "group": 8}, [(8, 4, 1)]),
    ],
    ids=str,
)
def test_a_transposed_convolution_multiplies_no_zeros(device, x, weights, attributes, products):
    bias = {"b": random_array(weights[1] * attributes.get("group", 1))}
    assert check(device, [node("ConvTranspose", "x w b", "y", **attributes)], x, weights, bias) == products


@pytest.mark.parametrize(
    ("x", "weights", "attributes", "products"),
    [
        # Channels that are no multiple of 8.
        ((1, 13, 7, 6), (10, 13, 3, 3), {"pads": [1, 2, 0, 1]}, [(16, 3, 3, 16)]),
        ((2, 58, 5, 5), (58, 58, 1, 1), {}, [(64, 1, 1, 64)]),
        ((1, 41, 9), (8, 41, 3), {"pads": [2, 2], "dilations": [2]}, [(8, 3, 48)]),
        ((1, 26, 6, 6), (8, 13, 3, 3), {"group": 2}, [(8, 3, 3, 13)]),
        # Three axes.
        ((1, 8, 4, 6, 6), (8, 8, 1, 3, 3), {"strides": [1, 2, 1], "pads": [0, 1, 1] * 2}, [(8, 3, 3, 8)]),
        ((1, 9, 4, 3, 5), (8, 9, 3, 1, 1), {"strides": [2, 1, 1], "pads": [1, 0, 0] * 2}, [(8, 3, 1, 16)]),
        ((1, 8, 4, 3, 5), (8, 8, 1, 3, 3), {"pads": [1] * 6}, [(8, 1, 3, 3, 8)]),
        ((1, 8, 4, 3, 5), (8, 8, 3, 1, 1), {"strides": [1, 1, 2]}, [(8, 3, 1, 1, 8)]),
        # Few channels.
        ((1, 1, 5, 6, 7), (32, 1, 3, 3, 3), {"pads": [1] * 6}, [(32, 1, 3, 16)]),
        ((1, 1, 7, 9, 9), (8, 1, 3, 3, 3), {"strides": [2] * 3, "dilations": [2, 1, 1]}, [(8, 3, 3, 8)]),
        ((1, 3, 4, 9, 9), (16, 3, 3, 7, 7), {"strides": [1, 2, 2], "pads": [1, 3, 3] * 2}, [(16, 7, 7, 16)]),
        ((1, 3, 4, 8, 8), (16, 3, 2, 4, 4), {"strides": [2, 4, 4]}, [(16, 1, 1, 96)]),
        ((2, 2, 53), (24, 2, 7), {"strides": [3], "pads": [3, 1]}, [(24, 1, 16)]),
        # Images, with kernels that are multiples of their strides or not.
        ((2, 3, 14, 15), (16, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}, [(16, 2, 7, 16)]),
        ((2, 3, 10, 11), (16, 3, 3, 3), {"strides": [2, 2], "pads": [0, 0, 1, 1]}, [(16, 1, 3, 16)]),
        ((2, 3, 23, 22), (8, 3, 11, 11), {"strides": [4, 4], "pads": [2] * 4}, [(8, 2, 11, 24)]),
        ((2, 1, 10, 14), (8, 1, 4, 5), {"strides": [2, 3], "pads": [1, 2, 0, 1]}, [(8, 1, 5, 8)]),
        ((2, 3, 14, 15), (16, 3, 6, 6), {"strides": [2, 2], "pads": [2] * 4}, [(16, 3, 3, 16)]),
        ((2, 3, 14, 15), (16, 3, 3, 3), {"pads": [1, 0, 2, 1]}, [(16, 1, 3, 16)]),
        ((2, 3, 14, 15), (16, 3, 5, 4), {"strides": [1, 2]}, [(16, 1, 4, 16)]),
        ((2, 3, 21, 22), (16, 3, 7, 7), {"strides": [7, 7]}, [(16, 1, 1, 152)]),
        # Groups with long kernels.
        ((1, 96, 40), (96, 48, 128), {"group": 2, "pads": [64, 64]}, [(96, 128, 48)]),
        ((2, 48, 41), (72, 16, 32), {"group": 3, "pads": [16, 15], "strides": [2]}, [(72, 32, 16)]),
        ((1, 32, 70), (32, 16, 18), {"group": 2, "dilations": [3], "strides": [2]}, [(32, 18, 16)]),
        ((1, 32, 25), (32, 16, 19), {"group": 2, "pads": [9, 9]}, [(32, 19, 16)]),
        ((1, 32, 25), (32, 16, 5), {"group": 2}, [(32, 5, 16)]),
    ],
    ids=str,
)
def test_a_convolution_becomes_a_dense_product(device, x, weights, attributes, products):
    bias = {"b": random_array(weights[0])}
    assert check(device, [node("Conv", "x w b", "y", **attributes)], x, weights, bias) == products


@pytest.mark.parametrize(
    ("scales", "kernel", "attributes", "products"),
    [
        ([2, 2], (3, 3), {"pads": [1] * 4}, [(32, 2, 2, 32)]),
        ([2, 1], (5, 3), {"pads": [0, 1, 3, 0]}, [(16, 3, 3, 32)]),
        ([3], (3,), {"pads": [4, 1]}, [(8, 1, 32), (16, 2, 32)]),
        ([2, 2], (3, 3), {"strides": [2, 1]}, [(8, 3, 3, 32)]),
        ([2, 2], (3, 3), {"dilations": [2, 2]}, [(8, 3, 3, 32)]),
        ([1.5, 1.5], (3, 3), {}, [(8, 3, 3, 32)]),
    ],
    ids=str,
)
def test_a_convolution_of_an_upsampled_image_reads_the_small_one(device, scales, kernel, attributes, products):
    resize = node("Resize", ["x", "", "scales"], "u", nearest_mode="floor", coordinate_transformation_mode="asymmetric")
    nodes = [resize, node("Conv", "u w", "y", **attributes)]
    shape = (1, 32, 6, 4)[: 2 + len(scales)]
    assert check(device, nodes, shape, (8, 32, *kernel), {"scales": np.float32([1, 1, *scales])}) == products


@pytest.mark.parametrize(("x", "weights"), [((2, 19, 1, 1), (228, 19, 1, 1)), ((2, 1, 256), (1, 1, 5))], ids=str)
def test_a_tiny_convolution_gets_no_pass_before_it(device, x, weights):
    model = make_model([node("Conv", "x w", "y")], {"x": (np.float32, x)}, ["y"], {"w": random_array(*weights)})
    with use_device(device) as name:
        layers = propfan.build(model, device=name, precision="fp16").layers
    assert not any("Pad" in layer.detail for layer in layers)


@pytest.mark.parametrize(("width", "depth"), [(136, 56), (24, 49)])
def test_a_wide_matrix_product_has_its_depth_padded(device, width, depth):
    nodes = [node("Transpose", "x", "rows", perm=[0, 2, 1]), node("MatMul", "rows w", "y")]
    assert check(device, nodes, (2, 49, 11), (49, width)) == [(depth, width)]
