// Forms of boxes, and greedy suppression among the best of them.
#include "onnx/ops/boxes.h"

namespace propfan::onnx {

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

Expr gather_per_image(Expr table, Expr indices) {
  ir::Graph& graph = table.graph();
  const Expr first = iota_along(graph, table.dim(0), 0, indices.rank()) * dim_scalar(graph, table.dim(1));
  return gather(flatten_at(table, 2), first + indices, 0);
}

Expr gather_per_row(Expr table, Expr indices) { return squeeze(gather_per_image(unsqueeze(table, 2), indices), 2); }

Expr Suppression::kept(Expr boxes, Expr valid) const {
  ir::Attributes attributes = ir::Attributes().set_dim("wanted", wanted);
  if (margin != 0) attributes.set_real("margin", margin);
  return emit(boxes.graph(), ir::Op::Suppress, {boxes, valid, limit}, attributes);
}

Expr Suppression::choose(Expr boxes, Expr first_box, Expr scores, Expr threshold, const Dim& count) const {
  const auto [best, order] = sort(scores, count, true);
  const Expr valid = threshold ? best > threshold : map(Scalar::equal, best, best);
  const Expr marks = cast(kept(gather(boxes, first_box + order, 0), valid), DataType::float32);
  // The sort is stable, so it finds the first marks.
  const auto [is_kept, place] = sort(marks, wanted, true);
  return select(is_kept > 0, gather_per_row(order, place), scalar_like(order, -1));
}

}  // namespace propfan::onnx
