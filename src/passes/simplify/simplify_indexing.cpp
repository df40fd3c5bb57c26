// Turns Gathers whose indices merely count into movement, and decides comparisons and range checks of such
// indices. A rule fires only where the indices are in range at every size, so no error is lost.
// Rows of quantised weights are picked before they are dequantised.
#include <algorithm>

#include "passes/layout.h"
#include "passes/match.h"
#include "passes/simplify/affine.h"
#include "passes/simplify/simplify.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// The shape of `x` with `part` in place of one axis.
Dims with_axes(Expr x, std::int64_t axis, const Dims& part) {
  Dims shape = x.shape();
  shape.insert(shape.erase(shape.begin() + axis), part.begin(), part.end());
  return shape;
}

Expr gather_as_movement(Expr x, const Affine& index) {
  const Expr table = x->input(0);
  const std::int64_t axis = x->attributes.integer("axis");
  Dims varying = x->input(1).shape();
  Dims moving_steps;
  for (std::size_t i = 0; i < varying.size(); ++i) {
    if (index.steps[i] == 0) varying[i] = 1;
    if (index.steps[i] != 0) moving_steps.push_back(index.steps[i]);
  }
  const std::optional<Ints> order = memory_order(varying, index.steps);
  std::int64_t step = 1;
  if (moving_steps.size() == 1 && moving_steps[0].is_constant()) {
    step = moving_steps[0].constant();
  } else if (!order || !std::ranges::is_sorted(*order)) {
    return {};
  }
  const Expr rows = slice_axis(table, axis, index.offset, product(varying), step);
  return broadcast_to(simplified(reshape(rows, with_axes(table, axis, varying))), x.shape());
}

Expr simplify_gather(Expr x) {
  const Expr table = x->input(0);
  const Expr indices = x->input(1);
  const std::int64_t axis = x->attributes.integer("axis");
  const std::optional<Affine> index = affine_of(indices);
  if (index && index->is_at_least(indices.shape(), 0) && index->is_below(indices.shape(), table.dim(axis))) {
    if (const Expr moved = gather_as_movement(x, *index)) return moved;
  }
  return {};
}

/// For a Gather or a Slice of whole rows of a Dequantise, which may have been cast.
Expr pick_before_dequantising(Expr x) {
  const Expr table = x->input(0);
  const Expr weights = is_float_cast(table) ? table->input(0) : table;
  if (!weights.is(Op::Dequantise)) return {};
  Expr rows = weights->input(0);
  if (x.is(Op::Gather)) {
    if (x->attributes.integer("axis") == table.rank() - 1) return {};
    rows = rebuild(*x.node, {rows, x->input(1)});
  } else {
    const Ints& steps = x->attributes.ints("steps");
    if (x.dim(-1) != table.dim(-1) || steps.back() != 1) return {};
    Dims shape = x.shape();
    shape.back() = rows.dim(-1);
    rows = slice(rows, x->attributes.dims("starts"), shape, steps);
  }
  return cast(rebuild(*weights.node, {rows}), x.element());
}

}  // namespace

Expr simplify_indexing(Expr x) {
  if (x.is(Op::Gather) || x.is(Op::Slice)) {
    if (const Expr picked = pick_before_dequantising(x)) return picked;
  }
  if (x.is(Op::Gather)) return simplify_gather(x);
  if (x.is(Scalar::check_index)) {
    const std::optional<Affine> index = affine_of(x->input(0));
    const std::optional<Affine> size = index ? affine_of(x->input(1)) : std::nullopt;
    const bool inside =
        size && size->is_uniform() && index->is_at_least(x.shape(), 0) && index->is_below(x.shape(), size->offset);
    return inside ? x->input(0) : Expr{};
  }
  if (const std::optional<Affine> margin = margin_of(x)) {
    if (margin->is_at_least(x.shape(), 0)) return filled(x.graph(), DataType::boolean, x.shape(), 1);
    if (margin->is_below(x.shape(), 0)) return filled(x.graph(), DataType::boolean, x.shape(), 0);
  }
  return {};
}

}  // namespace propfan::passes
