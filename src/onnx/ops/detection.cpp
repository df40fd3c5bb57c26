// Non-maximum suppression: ONNX's operator, and the TensorRT plugin that detectors are often exported with.
#include <cmath>

#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

// Boxes have four numbers on their last axis: two for a first point, then two for a second point or a size.
Expr first_pair(Expr boxes) { return slice_axis(boxes, -1, 0, 2); }
Expr second_pair(Expr boxes) { return slice_axis(boxes, -1, 2, 2); }

Expr centres_to_corners(Expr boxes) {
  const Expr half = second_pair(boxes) / 2;
  return ir::concat({first_pair(boxes) - half, first_pair(boxes) + half}, -1);
}

Expr low_corner_first(Expr boxes) {
  const Expr first = first_pair(boxes), second = second_pair(boxes);
  return ir::concat({map(Scalar::min, first, second), map(Scalar::max, first, second)}, -1);
}

/// For `table` [batch, N, features] and `indices` [batch, …], the rows [batch, …, features].
Expr gather_per_image(Expr table, Expr indices) {
  ir::Graph& graph = table.graph();
  const Expr first = iota_along(graph, table.dim(0), 0, indices.rank()) * dim_scalar(graph, table.dim(1));
  return gather(flatten_at(table, 2), first + indices, 0);
}

/// Suppress, for `valid` [batch, class, N] and boxes that broadcast against it.
Expr suppress_per_class(Expr boxes, Expr valid, Expr limit) {
  const Expr groups = flatten_at(valid, 2);
  boxes = reshape(broadcast_to(boxes, joined(valid.shape(), {4})), joined(groups.shape(), {4}));
  return reshape(suppress(boxes, groups, limit), valid.shape());
}

/// How many of the elements up to each, along the last axis, are true.
Expr running_count(Expr mask) { return prefix_scan(cast(mask, DataType::int64), -1, "add"); }

Expr non_max_suppression(Call& call) {
  ir::Graph& graph = call.graph();
  Expr scores = call.input(1, 3);
  const Dim classes = scores.dim(1);
  Expr boxes = with_shape(call, call.input(0), {scores.dim(0), scores.dim(2), 4}, "boxes");
  boxes = call.flag("center_point_box") ? centres_to_corners(boxes) : low_corner_first(boxes);
  const auto is_given = [&](std::size_t index) {
    return call.has_input(index) && product(call.input(index).shape()) != 0;
  };
  const Expr most = is_given(2) ? call.scalar_input(2) : dim_scalar(graph, 0);
  const Expr limit = is_given(3) ? call.scalar_input(3) : scalar_like(boxes, 0);

  Dim count = scores.dim(2);
  if (is_given(4)) {
    // Few scores pass, so only those are sorted. Rounding their number up lets most runs share a plan.
    constexpr std::int64_t step = 64;
    const Expr passes = scores > call.scalar_input(4);
    const Expr passing = reduce(reduce(cast(passes, DataType::int64), {2}, "add"), {0, 1, 2}, "max", false);
    count = min(count, step * read_dims((map(Scalar::max, passing, 1) + (step - 1)) / step, false)[0]);
    scores = select(passes, scores, scalar_like(scores, -HUGE_VAL));
  }
  const auto [best, order] = sort(scores, count, true);
  const Expr valid = is_given(4) ? best > call.scalar_input(4) : map(Scalar::equal, best, best);
  const Expr kept = suppress_per_class(gather_per_image(boxes, order), valid, limit);
  const Dims flat{product(kept.shape())};
  const Expr chosen = true_positions(reshape(map(Scalar::bit_and, kept, running_count(kept) <= most), flat));
  const Expr group = chosen / dim_scalar(graph, count);
  const Expr class_count = dim_scalar(graph, classes);
  return stack({group / class_count, map(Scalar::mod, group, class_count), gather(reshape(order, flat), chosen, 0)}, 1);
}

/// The corners [batch, K, 4] of the boxes that the flat indices `order` [batch, K] into the scores refer to.
Expr decode_boxes(Call& call, Expr order) {
  const Expr scores = call.input(1);
  const Dim &batch = scores.dim(0), &anchors = scores.dim(1), &classes = scores.dim(2);
  const Expr anchor = order / dim_scalar(call.graph(), classes);
  Expr boxes = call.input(0);
  if (boxes.rank() == 4 && boxes.dim(2) == 1) boxes = squeeze(boxes, 2);
  if (boxes.rank() == 4) {
    boxes = broadcast_to(boxes, {batch, anchors, classes, 4});
    boxes = widen(gather_per_image(reshape(boxes, {batch, anchors * classes, 4}), order));
  } else {
    boxes = widen(gather_per_image(with_shape(call, boxes, {batch, anchors, 4}, "boxes"), anchor));
  }
  const bool centres = call.flag("box_coding");
  if (!centres) boxes = low_corner_first(boxes);
  if (call.has_input(2)) {
    const Expr priors = widen(gather_per_image(broadcast_to(call.input(2, 3), {batch, anchors, 4}), anchor));
    const Expr size = second_pair(priors);
    boxes = centres
                ? ir::concat(
                      {first_pair(boxes) * size + first_pair(priors), map(Scalar::exp, second_pair(boxes)) * size}, -1)
                : boxes + low_corner_first(priors);
  }
  return centres ? centres_to_corners(boxes) : boxes;
}

double logit(double probability) {
  return probability <= 0 ? -HUGE_VAL : probability >= 1 ? HUGE_VAL : std::log(probability / (1 - probability));
}

Exprs efficient_nms(Call& call) {
  // Like the plugin, this looks only at the highest scores of an image.
  constexpr std::int64_t most_candidates = 5000;
  ir::Graph& graph = call.graph();
  const DataType type = call.input(0).element();
  if (!is_half(type) && type != DataType::float32) invalid("the boxes are {}; expected float32 or float16", type);
  call.ignore("plugin_version");
  call.ignore("plugin_namespace");
  Expr scores = cast(call.input(1, 3), DataType::float32);
  const Dim batch = scores.dim(0), classes = scores.dim(2);
  // Logits are compared and sorted as they are, since the sigmoid makes all large ones 1.
  const bool has_logits = call.flag("score_activation");
  const double threshold = has_logits ? logit(call.real("score_threshold")) : call.real("score_threshold");
  const Expr is_background =
      map(Scalar::equal, iota(graph, classes), dim_scalar(graph, call.integer("background_class", -1)));
  const Expr passes = map(Scalar::bit_and, scores >= threshold, map(Scalar::logical_not, is_background));
  scores = flatten_at(select(passes, scores, scalar_like(scores, -HUGE_VAL)), 1);
  const auto [best, order] = sort(scores, min(scores.dim(1), most_candidates), true);
  const Expr labels = map(Scalar::mod, order, dim_scalar(graph, classes));
  const Expr boxes = decode_boxes(call, order);

  Expr valid = unsqueeze(best > -HUGE_VAL, 1);
  if (!call.flag("class_agnostic")) {
    valid = map(Scalar::bit_and, valid, map(Scalar::equal, unsqueeze(labels, 1), iota_along(graph, classes, 1, 3)));
  }
  // An overlap that equals the threshold suppresses too.
  const Expr limit = scalar_like(boxes, std::nextafter(static_cast<float>(call.real("iou_threshold")), -1.0F));
  const Expr kept = reduce(suppress_per_class(unsqueeze(low_corner_first(boxes), 1), valid, limit), {1}, "max", false);

  // Detection i is the candidate before which at most i were kept.
  const Expr slots = iota_along(graph, positive_integer(call, "max_output_boxes"), 1, 3);
  const Expr source = reduce(cast(unsqueeze(running_count(kept), 1) <= slots, DataType::int64), {2}, "add", false);
  const auto detections = [&, source](Expr table, DataType as) {
    return cast(gather_per_image(pad(table, {0, 0, 0}, {0, 1, 0}), source), as);
  };
  const Expr found = reduce(cast(source < dim_scalar(graph, kept.dim(1)), DataType::int32), {1}, "add");
  return {found, detections(boxes, type),
          squeeze(detections(unsqueeze(has_logits ? map(Scalar::sigmoid, best) : best, 2), type), 2),
          squeeze(detections(unsqueeze(labels, 2), DataType::int32), 2)};
}

const Family family("Detection", [](Registry& registry) {
  registry.add("NonMaxSuppression", 10, non_max_suppression);
  for (const char* name : {"EfficientNMS_TRT", "TRT.EfficientNMS_TRT", "trt.plugins.EfficientNMS_TRT"}) {
    registry.add(name, 1, efficient_nms).note = "looks at the 5,000 highest scores of each image, as the plugin does";
  }
});

}  // namespace
}  // namespace propfan::onnx
