// NonMaxSuppression.
#include <cmath>

#include "onnx/ops/boxes.h"

namespace propfan::onnx {
namespace {

/// Beyond any number of boxes. Exporters write "no limit" as the largest int64, which sums of sizes could not hold.
constexpr std::int64_t unlimited = std::int64_t{1} << 40;

/// At least the most that are true in a row of `passes`. Rounding it up lets most runs share a plan.
Dim most_passing(Expr passes) {
  constexpr double step = 64;
  // Sums of floats are the fast ones. They are exact up to 2^24, and the factor covers their error beyond that.
  const Expr most = reduce(reduce(cast(passes, DataType::float32), {1}, "add"), {0, 1}, "max", false) * 1.0001;
  return read_dims(cast(map(Scalar::ceil, map(Scalar::max, most, 1) / step) * step, DataType::int64), false)[0];
}

Expr non_max_suppression(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr given = call.input(1, 3);
  const Dim &classes = given.dim(1), &anchors = given.dim(2);
  Expr boxes = with_shape(call, call.input(0), {given.dim(0), anchors, 4}, "boxes");
  boxes = flatten_at(call.flag("center_point_box") ? centres_to_corners(boxes) : low_corner_first(boxes), 2);
  const auto option = [&](std::size_t index, Expr fallback) {
    return call.has_input(index) && product(call.input(index).shape()) != 0 ? call.scalar_input(index) : fallback;
  };
  const Expr asked = map(Scalar::min, option(2, dim_scalar(graph, 0)), dim_scalar(graph, unlimited));
  const Dim most = read_dims(map(Scalar::max, asked, 0), false)[0];
  const Expr threshold = option(4, {});

  // A group is one class of one image.
  Expr scores = flatten_at(given, 2);
  const Expr class_count = dim_scalar(graph, classes);
  const Expr first_box = iota_along(graph, scores.dim(0), 0, 2) / class_count * dim_scalar(graph, anchors);
  Dim count = anchors;
  if (threshold) {
    count = min(count, most_passing(scores > threshold));
    scores = select(scores > threshold, scores, scalar_like(scores, -HUGE_VAL));
  }

  // Most groups reach the limit among their best few boxes. Only the others sort and compare all.
  const Suppression rule{option(3, scalar_like(boxes, 0)), min(count, most)};
  const Dim few = 2 * most + 32;
  const bool few_are_all = most == unlimited || less_equal(anchors, few) == 1;
  Expr chosen = rule.choose(boxes, first_box, scores, threshold, few_are_all ? count : min(count, few));
  if (!few_are_all) {
    const Expr has_room = reduce(chosen, {1}, "min", false) < 0;
    const Expr has_more = threshold ? reduce(cast(scores > threshold, DataType::float32), {1}, "add", false)
                                    : dim_scalar(graph, anchors, DataType::float32);
    const Expr again =
        true_positions(map(Scalar::bit_and, has_room, has_more > dim_scalar(graph, few, DataType::float32)));
    chosen = scatter(chosen, again,
                     rule.choose(boxes, gather(first_box, again, 0), gather(scores, again, 0), threshold, count));
  }

  chosen = reshape(chosen, {product(chosen.shape())});
  const Expr found = true_positions(chosen >= 0);
  const Expr group = found / dim_scalar(graph, rule.wanted);
  return stack({group / class_count, map(Scalar::mod, group, class_count), gather(chosen, found, 0)}, 1);
}

const Family family("Detection",
                    [](Registry& registry) { registry.add("NonMaxSuppression", 10, non_max_suppression); });

}  // namespace
}  // namespace propfan::onnx
