"""RoiAlign, MaxRoiPool and NonMaxSuppression: their results, and that they cost what the job needs."""

import numpy as np
import pytest

import propfan
from support import assert_close, oracle, random_array
from support.operators import Dynamic, check_operator, integers, operator_model, randoms, regions

WHOLE = [0, 0, 83, 49]


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
def test_roi_align(device, mode, ratio, transformation):
    x = randoms((1, 3, 4, 6), (2, 3, 10, 8), (2, 3, 10, 8))
    boxes = Dynamic(regions(3), regions(7), regions(0))
    owners = Dynamic(integers(0, 1, 3), integers(0, 2, 7), integers(0, 2, 0))
    attributes = {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": transformation}
    check_operator(
        device, "RoiAlign", x, boxes, owners, output_height=2, output_width=3, spatial_scale=0.5, **attributes
    )


def test_max_roi_pool(device):
    boxes = [np.concatenate([integers(0, batch, 6, 1, dtype=np.float32), regions(6)], axis=1) for batch in (1, 2)]
    check_operator(
        device,
        "MaxRoiPool",
        randoms((1, 3, 4, 6), (2, 3, 10, 8)),
        Dynamic(*boxes),
        pooled_shape=[2, 3],
        spatial_scale=0.5,
    )


def uneven_regions():
    """Small ones among a large, a tall, a wide and an empty one, and some that reach outside or lie there."""
    odd = [
        WHOLE,
        [5, 0, 6, 49],
        [0, 7, 83, 8],
        [9, 9, 9, 9],
        [-30, -30, 20, 20],
        [60, 40, 130, 90],
        [200, 200, 240, 230],
    ]
    return Dynamic(*(np.float32(boxes) for boxes in ([*regions(20), *odd], [WHOLE], [WHOLE, [1, 1, 2, 2]])))


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("channels", [1, 39])
def test_roi_align_of_regions_that_differ_widely(device, mode, channels):
    x, owners = randoms(*[(2, channels, 50, 84)] * 3), Dynamic(*(integers(0, 2, count) for count in (27, 1, 2)))
    check_operator(device, "RoiAlign", x, uneven_regions(), owners, mode=mode, output_height=3, output_width=2)


def test_max_roi_pool_of_regions_that_differ_widely(device):
    boxes = Dynamic(*(np.insert(each, 0, 0, axis=1) for each in uneven_regions().arrays))
    check_operator(device, "MaxRoiPool", randoms(*[(1, 5, 50, 84)] * 3), boxes, pooled_shape=[3, 2])


@pytest.mark.parametrize("ratio", [0, 2])
def test_samples_outside_the_image_do_not_read_its_border(device, ratio):
    x, boxes = np.full((1, 4, 6, 6), np.inf, np.float32), np.float32([[20, 20, 30, 30], [-9, -9, -5, -5]])
    operands = Dynamic(x), Dynamic(boxes), np.zeros(2, np.int64)
    zeros = np.zeros((2, 4, 1, 1), np.float32)
    check_operator(device, "RoiAlign", *operands, sampling_ratio=ratio, using=lambda *_: zeros)


def bytes_allocated(model, inputs):
    sizes = []

    def allocate(size, _device):
        sizes.append(size)
        return np.empty(size, np.uint8)

    results = propfan.build(model, device="cpu", allocator=allocate).run(inputs)
    assert_close(results, oracle(model, inputs), 1e-4, 1e-4)
    return sum(sizes)


@pytest.mark.parametrize(("op_type", "ratio"), [("RoiAlign", 0), ("RoiAlign", 4), ("MaxRoiPool", 0)])
def test_one_large_region_does_not_cost_the_others_its_samples(op_type, ratio):
    x, boxes = random_array(1, 64, 100, 168), np.float32([[0, 0, 167, 99], *regions(299)])
    if op_type == "RoiAlign":
        operands = Dynamic(boxes), np.zeros(300, np.int64)
        attributes = {"output_height": 7, "output_width": 7, "sampling_ratio": ratio}
    else:
        operands, attributes = [Dynamic(np.insert(boxes, 0, 0, axis=1))], {"pooled_shape": [7, 7]}
    model, [inputs] = operator_model(op_type, Dynamic(x), *operands, **attributes)
    assert bytes_allocated(model, inputs) < 6 * (x.nbytes + 300 * 64 * 49 * 4)


@pytest.mark.parametrize("centres", [0, 1])
@pytest.mark.parametrize("threshold", [None, np.float32([0.5]), np.float32([99])])
def test_non_max_suppression(device, centres, threshold):
    boxes = Dynamic(regions(300)[None], regions(18).reshape(2, 9, 4), regions(0)[None])
    scores = randoms((1, 3, 300), (2, 2, 9), (1, 2, 0))
    limits = np.array([20]), np.float32([0.3]), threshold
    check_operator(device, "NonMaxSuppression", boxes, scores, *limits, center_point_box=centres)


def apart(count):
    """Boxes of which no two overlap."""
    corners = np.stack(np.divmod(np.arange(count), 1000), axis=1).astype(np.float32)
    return np.concatenate([corners, corners + 0.5], axis=1)[None]


@pytest.mark.parametrize("threshold", [None, np.float32([-1])])
@pytest.mark.parametrize(
    "most", [Dynamic([5], [0], [700]), np.array([5]), np.array([2**63 - 1])], ids=["fed", "5", "all"]
)
def test_suppression_looks_beyond_the_best_boxes_where_those_are_too_few(device, threshold, most):
    boxes, scores = apart(600).repeat(2, axis=0), random_array(2, 3, 600)
    boxes[1, :400] = boxes[1, 0]
    scores[1, 1, :400] += 9  # the best 400 of this one group are the same box
    operands = Dynamic(*[boxes] * 3), Dynamic(*[scores] * 3), most, np.float32([0.5]), threshold
    check_operator(device, "NonMaxSuppression", *operands)


def many_boxes(most):
    """Comparing every pair would take minutes. The best 1,000 are one box."""
    boxes, scores = apart(600_000), -np.arange(600_000, dtype=np.float32)[None, None]
    boxes[0, :1000] = boxes[0, 0]
    model, [inputs] = operator_model("NonMaxSuppression", Dynamic(boxes), Dynamic(scores), np.array([most]))
    return propfan.build(model, device="cpu"), inputs


def test_suppression_stops_at_its_limit():
    engine, inputs = many_boxes(3)
    assert engine.run(inputs, timeout=30)["y0"][:, 2].tolist() == [0, 1000, 1001]


def test_a_deadline_stops_suppression():
    engine, inputs = many_boxes(600_000)
    with pytest.raises(propfan.Error, match="time limit"):
        engine.run(inputs, timeout=0.5)
