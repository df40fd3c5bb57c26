"""The plugins of TensorRT, mmdeploy and Model Optimizer, against formulas in NumPy or ONNX's equivalent operators."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import propfan
from support import assert_close, make_model, node, oracle, random_array
from support.operators import Dynamic, check_operator, operator_model, randoms, regions, run_operator


def overlap(a, b, area_margin=0, shared_margin=0):
    sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    shared = np.prod(sides + shared_margin) if min(sides) >= 0 else 0
    return shared / (np.prod(a[2:] - a[:2] + area_margin) + np.prod(b[2:] - b[:2] + area_margin) - shared)


def greedy_detections(corners, scores, agnostic, most):
    """Per image: the best boxes of the classes other than 1 with a score of at least 0.6 and overlaps below 0.3."""
    counts = np.zeros((len(scores), 1), np.int32)
    boxes, best = np.zeros((len(scores), most, 4), np.float32), np.zeros((len(scores), most), np.float32)
    labels = np.zeros((len(scores), most), np.int32)
    for image, table in enumerate(scores):
        for box, label in sorted(np.ndindex(table.shape), key=lambda index: -table[index]):
            count = counts[image, 0]
            rivals = [boxes[image, slot] for slot in range(count) if agnostic or labels[image, slot] == label]
            hidden = any(overlap(rival, corners[image, box]) >= 0.3 for rival in rivals)
            if count < most and label != 1 and table[box, label] >= 0.6 and not hidden:
                boxes[image, count], best[image, count] = corners[image, box], table[box, label]
                labels[image, count] = label
                counts[image] += 1
    return counts, boxes, best, labels


@pytest.mark.parametrize("agnostic", [0, 1])
@pytest.mark.parametrize("with_anchors", [False, True])
def test_efficient_nms(device, agnostic, with_anchors):
    def expected(boxes, logits, anchors=None):
        if with_anchors:
            centre, size = (
                boxes[..., :2] * anchors[..., 2:] + anchors[..., :2],
                np.exp(boxes[..., 2:]) * anchors[..., 2:],
            )
            boxes = np.concatenate([centre - size / 2, centre + size / 2], axis=-1)
        return greedy_detections(boxes, 1 / (1 + np.exp(-logits)), agnostic, 12)

    scores = randoms((1, 60, 4), (2, 3, 3))
    if with_anchors:
        operands = randoms((1, 60, 4), (2, 3, 4)), scores, Dynamic(abs(regions(60))[None], abs(regions(3))[None])
    else:
        operands = Dynamic(regions(60)[None], regions(6).reshape(2, 3, 4)), scores
    attributes = {"score_threshold": 0.6, "iou_threshold": 0.3, "max_output_boxes": 12, "background_class": 1}
    attributes |= {"score_activation": 1, "class_agnostic": agnostic, "box_coding": int(with_anchors)}
    check_operator(device, "EfficientNMS_TRT", *operands, outputs=4, domain="TRT", using=expected, **attributes)


@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_efficient_nms_ranks_logits_whose_sigmoids_are_all_1(device, threshold):
    boxes = np.float32([[[0, 0, 4, 4], [0, 0, 4, 4.1], [9, 9, 12, 12]]])
    attributes = {"score_threshold": threshold, "iou_threshold": 0.5, "max_output_boxes": 3, "score_activation": 1}
    operands = Dynamic(boxes), Dynamic(np.float32([[[20], [30], [40]]]))
    count, found, scores, _ = run_operator(device, "EfficientNMS_TRT", *operands, outputs=4, domain="TRT", **attributes)
    assert count.item() == 2 and scores.tolist() == [[1, 1, 0]]
    assert found[0, :2].tolist() == boxes[0, [2, 1]].tolist()


@pytest.mark.parametrize("domain", ["", "TRT", "com.example"])
def test_a_plugin_takes_any_domain_and_lists_of_one_number(device, domain):
    boxes, scores = np.float32([[[5, 5, 4, 4], [5, 5, 4, 4.1], [20, 20, 4, 4]]]), np.float32([[[0.9], [0.8], [0.7]]])
    fields = {"background_class": [-1], "box_coding": [1], "iou_threshold": [0.45], "score_threshold": 0.25}
    options = fields | {"max_output_boxes": 3, "plugin_version": "1", "outputs": 4, "domain": domain}
    count, found, _, _ = run_operator(device, "EfficientNMS_TRT", Dynamic(boxes), Dynamic(scores), **options)
    assert count.item() == 2 and found[0, :2].tolist() == [[3, 3, 7, 7], [18, 18, 22, 22]]
    with pytest.raises(propfan.Error, match="'box_coding' must be one number"):
        run_operator(device, "EfficientNMS_TRT", Dynamic(boxes), Dynamic(scores), **options | {"box_coding": [1, 1]})


def batched_detections(boxes, scores, *margins):
    """Rows of (box, score, label, index): the best 9 that are kept among each class's best 20, but for class 1."""
    rows = np.tile(np.float32([0, 0, 0, 0, 0, -1, -1]), (len(boxes), 9, 1))
    for image, table in enumerate(scores):
        found = []
        for label in (0, 2):
            group, kept = label % boxes.shape[2], []
            for index in np.argsort(-table[:, label], kind="stable")[:20]:
                box, score = boxes[image, index, group], table[index, label]
                if score > 0.2 and all(overlap(box, other, *margins) <= 0.3 for other in kept):
                    kept.append(box)
                    found.append([*box, score, label, group * len(table) + index])
        for slot, row in enumerate(sorted(found, key=lambda row: -row[4])[:9]):
            rows[image, slot] = row
    return rows


def batched_operands(sets):
    shapes = (2, 70), (1, 3), (1, 0)
    boxes = Dynamic(*(regions(batch * count * sets).reshape(batch, count, sets, 4) for batch, count in shapes))
    return boxes, randoms(*((batch, count, 3) for batch, count in shapes))


@pytest.mark.parametrize(("op_type", "sets"), [("BatchedNMS_TRT", 1), ("BatchedNMSDynamic_TRT", 3)])
@pytest.mark.parametrize(("normalised", "caffe", "margins"), [(1, 1, (0, 0)), (0, 1, (1, 1)), (0, 0, (1, 0))])
def test_batched_nms(device, op_type, sets, normalised, caffe, margins):
    def expected(boxes, scores):
        rows = batched_detections(boxes, scores, *margins)
        count = (rows[..., 5] >= 0).sum(1, dtype=np.int32, keepdims=op_type != "BatchedNMS_TRT")
        return count, rows[..., :4].clip(0, 1) if normalised else rows[..., :4], rows[..., 4], rows[..., 5]

    fields = {"shareLocation": int(sets == 1), "backgroundLabelId": 1, "numClasses": 3, "topK": 20, "keepTopK": 9}
    fields |= {"scoreThreshold": 0.2, "iouThreshold": 0.3, "isNormalized": normalised, "clipBoxes": normalised}
    fields |= {"scoreBits": 16, "caffeSemantics": caffe}
    check_operator(device, op_type, *batched_operands(sets), outputs=4, domain="TRT", using=expected, **fields)


@pytest.mark.parametrize(("sets", "outputs"), [(1, 2), (3, 3)])
def test_mmdeploy_nms(device, sets, outputs):
    def expected(boxes, scores):
        rows = batched_detections(boxes, scores)
        return (rows[..., :5], rows[..., 5].astype(np.int32), rows[..., 6].astype(np.int32))[:outputs]

    fields = {"background_label_id": 1, "num_classes": 3, "topk": 20, "keep_topk": 9, "score_threshold": 0.2}
    fields |= {"iou_threshold": 0.3, "is_normalized": 0, "clip_boxes": 0, "return_index": outputs - 2}
    operands = batched_operands(sets)
    check_operator(device, "TRTBatchedNMS", *operands, outputs=outputs, domain="mmdeploy", using=expected, **fields)


def standard(op_type, order=None, **attributes):
    """ONNX Runtime's result for one of ONNX's operators, as a function of the inputs."""

    def expected(*arrays):
        operands = [Dynamic(arrays[index]) for index in order or range(len(arrays))]
        model, [inputs] = operator_model(op_type, *operands, **attributes)
        return oracle(model, inputs)["y0"]

    return expected


@pytest.mark.parametrize(("mode", "padding", "align"), [(0, 0, 0), (1, 1, 1), (0, 2, 1), (0, 2, 0)])
def test_grid_sampler(device, mode, padding, align):
    names = {"mode": ["linear", "nearest"][mode], "padding_mode": ["zeros", "border", "reflection"][padding]}
    fields = {"interpolation_mode": mode, "padding_mode": padding, "align_corners": align}
    operands = randoms((1, 3, 4, 6), (2, 3, 10, 8)), randoms((1, 3, 5, 2), (2, 6, 2, 2))
    expected = standard("GridSample", align_corners=align, **names)
    check_operator(device, "grid_sampler", *operands, domain="mmdeploy", using=expected, **fields)


@pytest.mark.parametrize(
    ("op_type", "groups"),
    [
        ("MMCVModulatedDeformConv2d", {"groups": 2, "deform_groups": 2}),
        ("ModulatedDeformConv2d", {"group": 2, "deformable_group": 2}),
    ],
)
def test_modulated_deformable_convolution(device, op_type, groups):
    x = randoms((1, 4, 4, 6), (2, 4, 10, 8))
    offsets, mask = randoms((1, 24, 3, 2), (2, 24, 6, 4)), randoms((1, 12, 3, 2), (2, 12, 6, 4))
    weights, bias = randoms(*[(6, 2, 2, 3)] * 2), randoms((6,), (6,))
    sliding = {"strides": [2, 1], "pads": [1, 0, 1, 0], "dilations": [1, 2]}
    expected = standard("DeformConv", [0, 3, 1, 4, 2], group=2, offset_group=2, **sliding)
    fields = groups | {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2]}
    check_operator(device, op_type, x, offsets, mask, weights, bias, domain="mmdeploy", using=expected, **fields)


def test_multiscale_deformable_attention(device):
    def expected(values, sizes, starts, places, weights):
        batch, _, heads, width = values.shape
        total = 0
        for level, (size, start) in enumerate(zip(sizes, starts, strict=True)):
            maps = values[:, start : start + size.prod()].transpose(0, 2, 3, 1).reshape(batch * heads, width, *size)
            grid = 2 * places[:, :, :, level].swapaxes(1, 2).reshape(batch * heads, -1, 4, 2) - 1
            samples = standard("GridSample")(maps, grid).reshape(batch, heads, width, -1, 4)
            total = total + np.einsum("bhcqp,bqhp->bqhc", samples, weights[:, :, :, level])
        return total

    sizes, starts = Dynamic(np.int32([[6, 4], [3, 2]]), np.int32([[2, 5], [1, 1]])), Dynamic([0, 24], [0, 10])
    places = Dynamic(random_array(1, 7, 3, 2, 4, 2) / 2 + 0.5, random_array(2, 5, 3, 2, 4, 2) / 2 + 0.5)
    operands = randoms((1, 30, 3, 8), (2, 11, 3, 8)), sizes, starts, places, randoms((1, 7, 3, 2, 4), (2, 5, 3, 2, 4))
    check_operator(device, "MultiscaleDeformableAttnPlugin_TRT", *operands, domain="nvidia", using=expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_fp8_pairs_around_a_product(device, dtype):
    fp8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
    x, codes, scale = random_array(5, 16, dtype=dtype), random_array(16, 32).astype(fp8), dtype(2**-8)
    nodes = [
        node("TRT_FP8QuantizeLinear", "x scale", "q", domain="trt"),
        node("TRT_FP8DequantizeLinear", "q scale", "rounded", domain="trt"),
        node("TRT_FP8DequantizeLinear", "codes half", "w", domain="trt"),
        node("MatMul", "rounded w", "y"),
    ]
    constants = {"scale": scale, "half": dtype(0.5), "codes": codes.view(np.uint8)}
    model = make_model(nodes, {"x": x}, ["rounded", "y"], constants, {"": 17, "trt": 1})
    rounded = (x / scale).clip(-448, 448).astype(np.float32).astype(fp8).astype(dtype) * scale
    results = propfan.build(model, device=device).run({"x": x})
    assert_close(results["rounded"], rounded, 0, 0)
    assert_close(results["y"], rounded @ codes.astype(dtype) / 2, 2e-3, 2e-3)
