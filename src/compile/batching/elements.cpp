// Follows the arithmetic on indices, to show that each row of a flattened batch reaches only its own elements.
#include <algorithm>

#include "compile/batching/facts.h"
#include "core/types.h"
#include "ir/scalar_ops.h"

namespace propfan::compile::batching {
namespace {

using ir::Node;
using ir::Op;
using ir::Scalar;

Elements between(const Dim& low, const Dim& high, const Dim& step = 0) { return {step, low, high}; }

/// Arithmetic keeps bounds only for these, since others could wrap.
bool is_bounded(const Elements& x) { return x.low && x.high; }

/// The one value that all elements have, if it is not negative.
std::optional<Dim> factor_in(const Elements& x) {
  return is_bounded(x) && x.low == x.high && x.step == 0 && x.low->lower() >= 0 ? x.low : std::nullopt;
}

Elements of_constant(const Tensor& value) {
  // Larger tensors are weights, and larger numbers stand for "to the end".
  constexpr std::int64_t most_elements = 1 << 16, largest = std::int64_t{1} << 31;
  if (value.size() == 0 || value.size() > most_elements) return {};
  const auto [low, high] = std::ranges::minmax(to_integers(value));
  return low > -largest && high < largest ? between(low, high) : Elements{};
}

Elements of_sizes(const Dims& values) {
  return std::ranges::count(values, values.at(0)) == std::ssize(values) ? between(values[0], values[0]) : Elements{};
}

/// For `min` and `max`. On the side to which they lean, one operand's bound is enough.
Elements of_extreme(const Elements& a, const Elements& b, bool is_min) {
  const auto bound = [&](const std::optional<Dim>& x, const std::optional<Dim>& y, bool one_is_enough) {
    if (x && y) return std::optional(is_min ? min(*x, *y) : max(*x, *y));
    return !one_is_enough ? std::nullopt : x ? x : y;
  };
  return {0, bound(a.low, b.low, !is_min), bound(a.high, b.high, is_min)};
}

/// The operations that can carry a step.
std::optional<Elements> of_linear(Scalar op, const Facts& operands) {
  const Elements &a = operands[0].elements, &b = operands[1].elements;
  if (op == Scalar::check_index) {
    const std::optional<Dim>& size = operands[1].count;
    if (size)
      return stays_in_own_row(operands[0], *size) ? std::optional(between(0, a.step - 1, a.step)) : std::nullopt;
    return a.step == 0 && factor_in(b) ? std::optional(between(0, *b.low - 1)) : std::nullopt;
  }
  if (!is_bounded(a) || !is_bounded(b)) return std::nullopt;
  if (op == Scalar::add) return between(*a.low + *b.low, *a.high + *b.high, a.step + b.step);
  if (op == Scalar::sub) return between(*a.low - *b.high, *a.high - *b.low, a.step - b.step);
  if (op != Scalar::mul) return std::nullopt;
  const Elements& x = factor_in(b) ? a : b;
  const std::optional<Dim> factor = factor_in(b) ? factor_in(b) : factor_in(a);
  return factor ? std::optional(between(*x.low * *factor, *x.high * *factor, x.step * *factor)) : std::nullopt;
}

/// Of an int64 result whose operands have no step.
Elements bounds_of(const Node& node, int result, const Facts& operands, Sizes& sizes) {
  const ir::Expr self = node.result(result);
  if (self.is(Op::Constant)) return of_constant(node.attributes.tensor("value"));
  if (self.is(Op::Dims) && !node.attributes.dims("values").empty()) {
    return of_sizes(sizes(node.attributes.dims("values")));
  }
  if (self.is(Op::Sort) && result == 1) return between(0, operands[0].shape.back() - 1);
  if (self.is(Op::ArgReduce)) return between(0, operands[0].shape[node.attributes.integer("axis")] - 1);
  if (self.is(Scalar::cast) && node.inputs[0].element() == DataType::boolean) return between(0, 1);
  if (self.is(Scalar::min) || self.is(Scalar::max)) {
    return of_extreme(operands[0].elements, operands[1].elements, self.is(Scalar::min));
  }
  if (operands.empty() || !is_bounded(operands[0].elements)) return {};
  const Elements& x = operands[0].elements;
  if (self.is(Scalar::div) && x.low->lower() >= 0) {
    const std::optional<Dim> divisor = factor_in(operands[1].elements);
    if (divisor && divisor->lower() > 0) return between(0, floor_div(*x.high, *divisor));
  }
  if (self.is(Op::Reduce) && node.attributes.text("op") == "add") {
    Dim terms = 1;
    for (const std::int64_t axis : node.attributes.ints("axes")) terms = terms * operands[0].shape[axis];
    return between(*x.low * terms, *x.high * terms);
  }
  return {};
}

std::optional<Elements> step_and_bounds(const Node& node, int result, const Facts& operands, Sizes& sizes) {
  const bool holds_indices = node.types[result].element == DataType::int64;
  if (holds_indices && node.op == Op::Iota) {
    const Dim size = sizes(node.attributes.dim("size"));
    const std::optional<Dim> share = per_row(size);
    return share ? between(0, *share - 1, *share) : between(0, size - 1);
  }
  if (holds_indices && node.op == Op::Map && operands.size() == 2 && !operands[0].count) {
    if (std::optional<Elements> linear = of_linear(node.scalar, operands)) return linear;
  }
  if (std::ranges::any_of(operands, [](const Fact& x) { return x.count.has_value(); })) return std::nullopt;
  const auto has_step = [](const Fact& x) { return x.elements.step != 0; };
  switch (node.op) {
    // The step of a Gather's or a Scatter's indices is a matter for `follow_rows`.
    case Op::Reshape:
    case Op::Transpose:
    case Op::Broadcast:
    case Op::Slice:
    case Op::Gather:
      return operands[0].elements;
    case Op::Scatter:
      return has_step(operands[0]) || has_step(operands[2]) ? std::nullopt : std::optional(Elements{});
    default:
      if (std::ranges::any_of(operands, has_step)) return std::nullopt;
      return holds_indices ? bounds_of(node, result, operands, sizes) : Elements{};
  }
}

}  // namespace

std::optional<Elements> follow_elements(const Node& node, int result, const Facts& operands, Sizes& sizes) {
  std::optional<Elements> elements = step_and_bounds(node, result, operands, sizes);
  if (!elements) return std::nullopt;
  elements->varies =
      node.op == Op::Random || std::ranges::any_of(operands, [](const Fact& x) { return x.elements.varies; });
  return elements;
}

bool stays_in_own_row(const Fact& indices, const Dim& size) {
  const Elements& x = indices.elements;
  if (!indices.rows || per_row(size) != x.step || !x.low || less_equal(0, *x.low) != 1) return false;
  // An index that all rows have in common, and that is too large, takes the last row out of range and fails the run.
  if (!x.varies) return true;
  // A broadcast size is at least each of its operands, or else 0, which no index fits.
  const Dims limits = x.step.kind() == Dim::Kind::broadcast ? x.step.operands() : Dims{};
  const auto is_above = [&](const Dim& limit) { return less(*x.high, limit) == 1; };
  return x.high && (is_above(x.step) || std::ranges::any_of(limits, is_above));
}

}  // namespace propfan::compile::batching
