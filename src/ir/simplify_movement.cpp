// Local simplification of nodes that only move elements: no-ops vanish, chains merge, and Broadcast moves outwards.
#include <algorithm>

#include "ir/build.h"
#include "ir/constant_reads.h"
#include "ir/simplify.h"

namespace propfan::ir {
namespace {

using std::size_t;

Expr simplify_reshape(Expr x, const Dims& shape) {
  if (x.shape() == shape) return x;
  if (x.is(Op::Reshape)) return reshape(x->inputs[0], shape);
  if (x.is(Op::Constant) && is_static(shape)) {
    return constant(x.graph(), peek_value(x->attributes).reshaped(evaluate(shape, {})));
  }
  if (!x.is(Op::Broadcast)) return {};
  const Expr source = x->inputs[0];
  if (without_ones(source.shape()).empty()) return broadcast_to(reshape(source, {}), shape);
  if (without_ones(x.shape()) != without_ones(shape)) return {};
  Dims smaller;
  size_t axis = 0;
  for (const Dim& size : shape) {
    while (size != 1 && x.shape()[axis] == 1) ++axis;
    smaller.push_back(size == 1 ? size : source.shape()[axis++]);
  }
  return broadcast_to(reshape(source, smaller), shape);
}

Expr simplify_transpose(Expr x, const Ints& permutation, const Dims& shape) {
  if (std::ranges::is_sorted(permutation)) return x;
  if (x.is(Op::Transpose)) {
    Ints merged;
    for (const auto axis : permutation) merged.push_back(x->attributes.ints("permutation")[static_cast<size_t>(axis)]);
    return transpose(x->inputs[0], merged);
  }
  if (x.is(Op::Broadcast)) return broadcast_to(transpose(x->inputs[0], permutation), shape);
  // Only for constants: elsewhere a Transpose can still cancel against another, and a Reshape could not.
  Ints moved = permutation;
  std::erase_if(moved, [&](std::int64_t axis) { return x.dim(axis) == 1; });
  return x.is(Op::Constant) && std::ranges::is_sorted(moved) ? reshape(x, shape) : Expr{};
}

Expr simplify_slice(Expr x, Dims starts, Dims shape, Ints steps) {
  const auto is_zero = [](const Dim& start) { return start == 0; };
  const auto is_one = [](std::int64_t step) { return step == 1; };
  if (shape == x.shape() && std::ranges::all_of(starts, is_zero) && std::ranges::all_of(steps, is_one)) return x;
  if (x.is(Op::Slice)) {
    for (size_t i = 0; i < steps.size(); ++i) {
      const std::int64_t step = x->attributes.ints("steps")[i];
      starts[i] = x->attributes.dims("starts")[i] + starts[i] * step;
      steps[i] = (Dim(steps[i]) * step).constant();
    }
    return slice(x->inputs[0], starts, shape, steps);
  }
  if (!x.is(Op::Broadcast)) return {};
  const Expr source = x->inputs[0];
  const Dims whole = shape;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (source.shape()[i] == x.shape()[i]) continue;
    if (source.shape()[i] != 1) return {};
    starts[i] = 0;
    shape[i] = 1;
    steps[i] = 1;
  }
  return broadcast_to(slice(source, starts, shape, steps), whole);
}

Expr simplify_concat(const Proposal& node) {
  const std::int64_t axis = node.attributes.integer("axis");
  Exprs parts = node.inputs;
  std::erase_if(parts, [&](Expr part) { return part.dim(axis) == 0; });
  if (parts.size() == 1) return reshape(parts[0], node.type.shape);
  return parts.empty() || parts.size() == node.inputs.size() ? Expr{} : concat(parts, axis);
}

/// One known index is a slice.
Expr simplify_gather(const Proposal& node) {
  const std::optional<Dims> indices = known_values(node.inputs[1]);
  if (!indices || indices->size() != 1) return {};
  const Dim& index = indices->front();
  const std::int64_t axis = node.attributes.integer("axis");
  const Dim& size = node.inputs[0].dim(axis);
  const Dim start = select(less(index, 0), index + size, index);
  const Dim inside = less_equal(0, start) * less(start, size);
  if (inside == 0) return {};
  node.graph.require(inside, "index {} is out of range for an axis of size {}", {index, size});
  return reshape(slice_axis(node.inputs[0], axis, start, 1), node.type.shape);
}

}  // namespace

Dims without_ones(Dims shape) {
  std::erase(shape, Dim(1));
  return shape;
}

Expr simplify_movement(const Proposal& node) {
  const Attributes& attributes = node.attributes;
  const Dims& shape = node.type.shape;
  const Expr x = node.inputs.empty() ? Expr{} : node.inputs[0];
  switch (node.op) {
    case Op::Reshape:
      return simplify_reshape(x, shape);
    case Op::Transpose:
      return simplify_transpose(x, attributes.ints("permutation"), shape);
    case Op::Broadcast:
      if (x.shape() == shape) return x;
      return x.is(Op::Broadcast) ? broadcast_to(x->inputs[0], shape) : Expr{};
    case Op::Slice:
      return simplify_slice(x, attributes.dims("starts"), shape, attributes.ints("steps"));
    case Op::Pad:
    case Op::Reduce:
      return x.shape() == shape ? x : Expr{};
    case Op::Concat:
      return simplify_concat(node);
    case Op::Gather:
      return simplify_gather(node);
    default:
      return {};
  }
}

}  // namespace propfan::ir
