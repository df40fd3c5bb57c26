// The TensorRT plugins that detectors are exported with. Their results have a fixed size, and are padded.
#include <cmath>

#include "onnx/ops/boxes.h"
#include "onnx/ops/plugin.h"

namespace propfan::onnx {
namespace {

DataType type_of_boxes(const Call& call) {
  const DataType type = call.input(0).element();
  if (!is_half(type) && type != DataType::float32) invalid("the boxes are {}; expected float32 or float16", type);
  return type;
}

/// How many of the elements up to each, along the last axis, are true.
Expr running_count(Expr mask) { return prefix_scan(cast(mask, DataType::int64), -1, "add"); }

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
  const bool centres = Plugin(call).flag("box_coding");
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
  Plugin plugin(call);
  const DataType type = type_of_boxes(call);
  Expr scores = cast(call.input(1, 3), DataType::float32);
  const Dim batch = scores.dim(0), classes = scores.dim(2);
  // Logits are compared and sorted as they are, since the sigmoid makes all large ones 1.
  const bool has_logits = plugin.flag("score_activation");
  const double threshold = has_logits ? logit(plugin.real("score_threshold")) : plugin.real("score_threshold");
  const Expr is_background =
      map(Scalar::equal, iota(graph, classes), dim_scalar(graph, plugin.integer("background_class", -1)));
  const Expr passes = map(Scalar::bit_and, scores >= threshold, map(Scalar::logical_not, is_background));
  scores = flatten_at(select(passes, scores, scalar_like(scores, -HUGE_VAL)), 1);
  const auto [best, order] = sort(scores, min(scores.dim(1), most_candidates), true);
  const Expr labels = map(Scalar::mod, order, dim_scalar(graph, classes));
  const Expr boxes = decode_boxes(call, order);

  Expr valid = unsqueeze(best > -HUGE_VAL, 1);
  if (!plugin.flag("class_agnostic")) {
    valid = map(Scalar::bit_and, valid, map(Scalar::equal, unsqueeze(labels, 1), iota_along(graph, classes, 1, 3)));
  }
  // An overlap that equals the threshold suppresses too.
  const Expr limit = scalar_like(boxes, std::nextafter(static_cast<float>(plugin.real("iou_threshold")), -1.0F));
  const Suppression rule{limit, plugin.count("max_output_boxes")};
  const Expr corners = broadcast_to(unsqueeze(low_corner_first(boxes), 1), joined(valid.shape(), {4}));
  const Expr groups = flatten_at(valid, 2);
  const Expr per_class = reshape(rule.kept(reshape(corners, joined(groups.shape(), {4})), groups), valid.shape());
  const Expr kept = reduce(per_class, {1}, "max", false);

  // Detection i is the candidate before which at most i were kept.
  const Expr slots = iota_along(graph, rule.wanted, 1, 3);
  const Expr source = reduce(cast(unsqueeze(running_count(kept), 1) <= slots, DataType::int64), {2}, "add", false);
  const auto detections = [&, source](Expr table, DataType as) {
    return cast(gather_per_image(pad(table, {0, 0, 0}, {0, 1, 0}), source), as);
  };
  const Expr found = reduce(cast(source < dim_scalar(graph, kept.dim(1)), DataType::int32), {1}, "add");
  return {found, detections(boxes, type),
          squeeze(detections(unsqueeze(has_logits ? map(Scalar::sigmoid, best) : best, 2), type), 2),
          squeeze(detections(unsqueeze(labels, 2), DataType::int32), 2)};
}

/// What TensorRT's BatchedNMS plugins and mmdeploy's have in common, under other names.
struct BatchedSettings {
  std::int64_t classes;
  std::int64_t background;
  std::int64_t candidates;  // for each class; all if not positive
  std::int64_t detections;  // for each image
  double score_threshold;
  double iou_threshold;
  bool clips;
  double margin = 0;  // as of Op::Suppress
};

/// Each is [batch, detections, …]. Padding has the box and the score 0, and the label and the index -1.
struct Detections {
  Expr boxes;
  Expr scores;
  Expr labels;
  Expr indices;  // among the image's boxes, which are those of one class after another's if they are not shared
};

/// Overlaps are those of `compared`, which has the shape of the node's boxes: [batch, N, classes or 1, 4].
Detections batched_detections(Call& call, const BatchedSettings& settings, Expr compared) {
  ir::Graph& graph = call.graph();
  const auto number = [&](const Dim& value) { return dim_scalar(graph, value); };
  const DataType type = type_of_boxes(call);
  const Dim &batch = compared.dim(0), &anchors = compared.dim(1), &sets = compared.dim(2), classes = settings.classes;
  call.require(max(equal(sets, 1), equal(sets, classes)), "there are boxes for {} classes; expected 1 or {}",
               {sets, classes});
  const auto by_class = [&](Expr boxes) {
    return transpose(with_shape(call, boxes, {batch, anchors, sets, 4}, "boxes"), {0, 2, 1, 3});
  };
  Expr scores = call.input(1);
  if (scores.rank() == 4) scores = squeeze(with_shape(call, scores, {batch, anchors, classes, 1}, "scores"), 3);
  scores = cast(with_shape(call, scores, {batch, anchors, classes}, "scores"), DataType::float32);
  const Expr none = scalar_like(scores, -HUGE_VAL);
  const Expr is_foreground =
      map(Scalar::logical_not, map(Scalar::equal, iota(graph, classes), number(settings.background)));
  scores = select(map(Scalar::bit_and, scores > settings.score_threshold, is_foreground), scores, none);
  scores = flatten_at(transpose(scores, {0, 2, 1}), 2);

  const Dim count = settings.candidates > 0 ? min(anchors, settings.candidates) : anchors;
  const Suppression rule{scalar_like(scores, settings.iou_threshold), min(count, settings.detections), settings.margin};
  const Expr group = iota_along(graph, batch * classes, 0, 2);
  const Expr set = group / number(classes) * number(sets) + map(Scalar::mod, group, number(sets));
  const Expr chosen = rule.choose(flatten_at(by_class(compared), 3), set * number(anchors), scores, none, count);

  // The best of all classes. With the padding, there are enough to sort.
  const auto per_image = [&](Expr x, Expr fill) {
    return pad(reshape(x, {batch, classes * rule.wanted}), {0, 0}, {0, settings.detections}, fill);
  };
  const Expr kept_scores = select(chosen >= 0, gather_per_row(scores, map(Scalar::max, chosen, 0)), none);
  const auto [best, place] = sort(per_image(kept_scores, none), settings.detections, true);
  const Expr is_found = best > none;
  const Expr labels = place / number(max(rule.wanted, 1));
  const Expr anchor = gather_per_row(per_image(chosen, number(-1)), place);
  const Expr indices = map(Scalar::mod, labels, number(sets)) * number(anchors) + anchor;
  const Expr table = pad(reshape(by_class(call.input(0)), {batch, sets * anchors, 4}), {0, 0, 0}, {0, 1, 0});
  const Expr boxes = gather_per_image(table, select(is_found, indices, number(sets * anchors)));
  return {.boxes = settings.clips ? clamp(boxes, 0, 1) : boxes,
          .scores = cast(select(is_found, best, scalar_like(best, 0)), type),
          .labels = select(is_found, labels, number(-1)),
          .indices = select(is_found, indices, number(-1))};
}

Exprs batched_nms(Call& call) {
  Plugin plugin(call);
  call.ignore("scoreBits");  // how coarsely the plugin may sort float16 scores
  BatchedSettings settings{.classes = plugin.count("numClasses"),
                           .background = plugin.integer("backgroundLabelId", 0),
                           .candidates = plugin.count("topK"),
                           .detections = plugin.count("keepTopK"),
                           .score_threshold = plugin.real("scoreThreshold"),
                           .iou_threshold = plugin.real("iouThreshold"),
                           .clips = plugin.flag("clipBoxes", true)};
  Dims shape = call.input(0, 4).shape();
  shape[2] = plugin.flag("shareLocation", shape[2] == 1) ? 1 : settings.classes;
  shape[3] = 4;
  Expr compared = low_corner_first(cast(with_shape(call, call.input(0), shape, "boxes"), DataType::float32));
  // A box in pixels includes its last row and column. Without Caffe's semantics, an intersection does not.
  const bool as_caffe = plugin.flag("caffeSemantics", true);
  if (!plugin.flag("isNormalized", true)) {
    if (as_caffe) compared = ir::concat({first_pair(compared), second_pair(compared) + 1}, -1);
    settings.margin = as_caffe ? 0 : 1;
  }
  const Detections found = batched_detections(call, settings, compared);
  const Expr count = reduce(cast(found.labels >= 0, DataType::int32), {1}, "add", call.op_type() != "BatchedNMS_TRT");
  return {count, found.boxes, found.scores, cast(found.labels, found.boxes.element())};
}

Exprs mmdeploy_nms(Call& call) {
  Plugin plugin(call);
  call.ignore("is_normalized");  // this plugin measures boxes in one way
  call.ignore("return_index");   // the node's outputs say it
  const BatchedSettings settings{.classes = plugin.count("num_classes"),
                                 .background = plugin.integer("background_label_id", 0),
                                 .candidates = plugin.integer("topk", 0),
                                 .detections = plugin.count("keep_topk"),
                                 .score_threshold = plugin.real("score_threshold"),
                                 .iou_threshold = plugin.real("iou_threshold"),
                                 .clips = plugin.flag("clip_boxes", true)};
  const Detections found = batched_detections(call, settings, cast(call.input(0, 4), DataType::float32));
  return {ir::concat({found.boxes, unsqueeze(found.scores, 2)}, 2), cast(found.labels, DataType::int32),
          cast(found.indices, DataType::int32)};
}

const Family family("TensorRT plugins", [](Registry& registry) {
  constexpr const char* note = "boxes in pixels with `caffeSemantics=0` are compared on the host";
  registry.add("*.BatchedNMS_TRT", 1, batched_nms).note = note;
  registry.add("*.BatchedNMSDynamic_TRT", 1, batched_nms).note = note;
  registry.add("*.EfficientNMS_TRT", 1, efficient_nms).note =
      "looks at the 5,000 highest scores of each image, as the plugin does";
  registry.add("*.TRTBatchedNMS", 1, mmdeploy_nms);
});

}  // namespace
}  // namespace propfan::onnx
