"""Resizing, sampling, transposed convolution and channel norms, with dynamic sizes."""

import numpy as np
import pytest

import propfan
from support import random_array
from support.operators import Dynamic, check_operator, randoms, run_operator


def images(channels=3):
    return randoms((1, channels, 4, 6), (2, channels, 10, 8))


TRANSFORMATIONS = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("scales", [[2, 2], [0.5, 1.5]])
def test_resize_by_scales(device, mode, transformation, scales):
    scales = np.float32([1, 1, *scales])
    check_operator(device, "Resize", images(), None, scales, mode=mode, coordinate_transformation_mode=transformation)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", ["align_corners", "tf_crop_and_resize"])
def test_corners_meet_where_the_new_size_is_rounded(device, mode, transformation):
    x, region = randoms((1, 2, 9, 7), (2, 2, 13, 11)), np.float32([0, 0, 0.125, 0, 1, 1, 0.75, 1])
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
    check_operator(device, "Resize", x, region, np.float32([1, 1, 0.5, 1.5]), **attributes)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("transformation", ["half_pixel", "asymmetric"])
@pytest.mark.parametrize("scales", [[2, 4], [0.5, 1]])
def test_nearest_resize_rounds_ties_as_asked(device, rounding, transformation, scales):
    attributes = {"nearest_mode": rounding, "coordinate_transformation_mode": transformation}
    check_operator(device, "Resize", images(), None, np.float32([1, 1, *scales]), **attributes)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
@pytest.mark.parametrize(("mode", "antialias"), [("linear", 0), ("linear", 1), ("cubic", 1)])
def test_resize_to_run_time_sizes(device, policy, mode, antialias):
    attributes = {"mode": mode, "antialias": antialias, "keep_aspect_ratio_policy": policy, "axes": [2, 3]}
    check_operator(device, "Resize", images(), None, None, Dynamic([7, 5], [3, 11]), using="onnx", **attributes)


@pytest.mark.parametrize("scale", [0.7, 0.1, 1.3, 1 / 3, 7 / 6])
def test_a_scale_that_a_float_cannot_hold_still_gives_the_intended_size(device, scale):
    x = randoms((2, 30), (2, 60))
    engine = check_operator(device, "Resize", x, None, np.float32([1, scale]), mode="linear", atol=1e-4)
    assert engine.run({"x0": random_array(2, 90)})["y0"].shape == (2, round(90 * scale))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_older_forms_of_resize(device, mode):
    check_operator(device, "Upsample", images(), mode=mode, scales=[1.0, 1.0, 2.0, 1.5], opset=7)
    check_operator(device, "Resize", images(), np.float32([1, 1, 0.75, 2.5]), mode=mode, opset=10)


@pytest.mark.parametrize("scale", [0, -1, np.nan])
def test_resize_refuses_a_bad_scale(device, scale):
    with pytest.raises(propfan.Error, match="a scale is"):
        run_operator(device, "Resize", randoms((4,)), None, np.float32([scale]))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample(device, mode, padding, align):
    grid = randoms((1, 3, 5, 2), (2, 6, 2, 2))
    check_operator(device, "GridSample", images(), grid, mode=mode, padding_mode=padding, align_corners=align)


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("sizes", [([2, 3, 4, 5], [1, 1, 2, 3]), ([2, 1, 3, 4, 2], [1, 1, 2, 2, 5])], ids=["2d", "3d"])
def test_affine_grid(device, align, sizes):
    theta = randoms(*((size[0], len(size) - 2, len(size) - 1) for size in sizes))
    check_operator(device, "AffineGrid", theta, Dynamic(*sizes), align_corners=align)


@pytest.mark.parametrize(("align", "place"), [(0, 0), (1, -1)])
def test_affine_grid_of_one_pixel(device, align, place):
    identity = np.array([[[1, 0, 0], [0, 1, 0]]], np.float16)
    [grid] = run_operator(device, "AffineGrid", Dynamic(identity), np.array([1, 1, 1, 1]), align_corners=align)
    assert grid.tolist() == [[[[place, place]]]]


@pytest.mark.parametrize("axes", [[2, 3], [-1, 1]])
def test_centre_crop_and_pad(device, axes):
    check_operator(device, "CenterCropPad", images(), Dynamic([7, 3], [5, 11]), axes=axes, using="onnx")


def test_mean_variance_norm_far_from_zero(device):
    def expected(x):
        wide = x.astype(np.float64)
        return ((wide - wide.mean((0, 2, 3), keepdims=True)) / wide.std((0, 2, 3), keepdims=True)).astype(np.float32)

    x = Dynamic(*(image + 1000 for image in images().arrays))
    check_operator(device, "MeanVarianceNormalization", x, using=expected, atol=1e-3)


def test_deformable_convolution(device):
    offsets, mask = randoms((1, 24, 2, 4), (2, 24, 5, 6)), randoms((1, 12, 2, 4), (2, 12, 5, 6))
    attributes = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 0, 0, 0]}
    operands = images(4), random_array(6, 2, 2, 3), offsets, random_array(6), mask
    check_operator(device, "DeformConv", *operands, **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2]},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"group": 2, "dilations": [2, 1]},
    ],
)
def test_transposed_convolution(device, attributes):
    bias = random_array(3 * attributes.get("group", 1))
    check_operator(device, "ConvTranspose", images(4), random_array(4, 3, 3, 4), bias, **attributes)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("DepthToSpace", {"blocksize": 2, "mode": "DCR"}),
        ("DepthToSpace", {"blocksize": 2, "mode": "CRD"}),
        ("SpaceToDepth", {"blocksize": 2}),
        ("LRN", {"size": 3, "alpha": 0.5}),
        ("LpNormalization", {"axis": 1, "p": 1}),
        ("LpPool", {"kernel_shape": [2, 3], "p": 3, "strides": [2, 2], "pads": [1, 0, 0, 1]}),
        ("GlobalLpPool", {"p": 2}),
    ],
)
def test_operators_of_one_image(device, op_type, attributes):
    check_operator(device, op_type, images(8), **attributes)


def test_instance_and_group_norms(device):
    check_operator(device, "InstanceNormalization", images(6), random_array(6), random_array(6))
    check_operator(device, "GroupNormalization", images(6), random_array(6), random_array(6), num_groups=2)
