// PyTorch exports `x[a:b, c:d] = y` as a Scatter whose rows count through a box. That is a Concat of y and the slices
// around it. The box must lie inside at every size, so no error is lost.
#include <algorithm>

#include "passes/match.h"
#include "passes/simplify/affine.h"
#include "passes/simplify/simplify.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// So that a long chain of assignments takes linear time to build.
constexpr std::size_t most_parts = 32;

struct Box {
  Dims whole;  // the target's shape, with an axis that is taken in steps split in two
  Dims sizes;
  Dims starts = {};
};

/// The axes that the target had before its rows were made one, and those of a row.
std::pair<Dims, Dims> axes_of(Expr target) {
  const Dims& shape = without_reshapes(target).shape();
  for (auto split = shape.end(); split != shape.begin(); --split) {
    Dims rows(shape.begin(), split);
    Dims columns(split, shape.end());
    if (product(rows) == target.dim(0) && product(columns) == target.dim(1)) return {rows, columns};
  }
  return {{target.dim(0)}, {target.dim(1)}};
}

/// Gives each axis of the indices one of the target's, in order. The others have a single place in the box.
std::optional<Box> find_sizes(const Dims& whole, const Dims& counts, const Dims& steps) {
  Box box{whole, Dims(whole.size(), 1)};
  std::size_t axis = 0;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] == 1) continue;
    for (;; ++axis) {
      if (axis == box.whole.size()) return std::nullopt;
      const Dim size = box.whole[axis];
      const Dim stride = product(std::span(box.whole).subspan(axis + 1));
      if (size == 1) continue;
      if (steps[i] == stride) break;
      const Dim step = floor_div(steps[i], stride);
      if (!step.is_constant() || step.constant() < 2 || step * stride != steps[i] || step == size) continue;
      if (size.known_divisor() % step.constant() != 0) continue;
      box.whole[axis] = floor_div(size, step);
      box.whole.insert(box.whole.begin() + static_cast<int>(axis) + 1, step);
      box.sizes.emplace_back(1);
      break;
    }
    box.sizes[axis++] = counts[i];
  }
  return box;
}

/// False unless the box that starts at that row is known to lie inside.
bool find_starts(Box& box, Dim row) {
  box.starts.resize(box.whole.size());
  for (std::size_t axis = box.whole.size(); axis-- > 0;) {
    const Dim& size = box.whole[axis];
    const Dim outer = axis == 0 || row == 0 || size == 0 ? 0 : floor_div(row, size);
    const Dim start = box.starts[axis] = size.is_constant() || outer * size == row ? row - outer * size : row;
    if (less_equal(0, start) * less_equal(start + box.sizes[axis], size) != 1) return false;
    row = start == row ? 0 : outer;
  }
  return row == 0;
}

/// Of `x` from `start` to `end`. Those of an earlier assignment are taken as they are, so that a chain of assignments
/// does not copy the whole each time.
Exprs parts_between(Expr x, int axis, const Dim& start, const Dim& end) {
  if (start == end) return {};
  const auto is_fixed = [&](Expr part) { return part.dim(axis).is_constant(); };
  if (!x.is(Op::Concat) || x->attributes.integer("axis") != axis || !is_static(Dims{start, end}) ||
      !std::ranges::all_of(x->inputs, is_fixed))
    return {simplified(slice_axis(x, axis, start, end - start))};
  Exprs parts;
  std::int64_t first = 0;
  for (const Expr part : x->inputs) {
    const std::int64_t from = std::max<std::int64_t>(start.constant() - first, 0);
    const std::int64_t to = std::min(end.constant() - first, part.dim(axis).constant());
    if (from < to) parts.push_back(simplified(slice_axis(part, axis, from, to - from)));
    first += part.dim(axis).constant();
  }
  return parts.size() > most_parts ? Exprs{concat(parts, axis)} : parts;
}

Expr assign(Expr target, Expr updates, const Box& box, int axis) {
  if (axis == std::ssize(box.whole)) return updates;
  const Dim& start = box.starts[axis];
  Exprs parts = parts_between(target, axis, 0, start);
  parts.push_back(assign(simplified(slice_axis(target, axis, start, box.sizes[axis])), updates, box, axis + 1));
  std::ranges::copy(parts_between(target, axis, start + box.sizes[axis], box.whole[axis]), std::back_inserter(parts));
  return concat(parts, axis);
}

}  // namespace

Expr simplify_scatter(Expr x) {
  if (!x.is(Op::Scatter) || x->attributes.text("op") != "assign") return {};
  const Expr rows = without_reshapes(x->input(1));
  const std::optional<Affine> index = affine_of(rows);
  if (!index) return {};
  const auto [row_axes, columns] = axes_of(x->input(0));
  // Rows that follow each other may cross the target's axes.
  for (const Dims& whole : {row_axes, Dims{x.dim(0)}, rows.shape()}) {
    std::optional<Box> box = product(whole) == x.dim(0) ? find_sizes(whole, rows.shape(), index->steps) : std::nullopt;
    if (!box || !find_starts(*box, index->offset)) continue;
    // Transposes on either side would not cancel across an axis that is split.
    const auto is_transposed = [](Expr operand) { return without_reshapes(operand).is(Op::Transpose); };
    if (box->whole != whole && (is_transposed(x->input(0)) || is_transposed(x->input(2)))) return {};
    const auto shaped = [&](Expr operand, Dims shape) {
      shape.insert(shape.end(), columns.begin(), columns.end());
      return simplified(reshape(operand, shape));
    };
    return reshape(assign(shaped(x->input(0), box->whole), shaped(x->input(2), box->sizes), *box, 0), x.shape());
  }
  return {};
}

}  // namespace propfan::passes
