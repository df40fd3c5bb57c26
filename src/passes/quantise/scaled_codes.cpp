// Follows a product's output channels back through the moves of its weights, to their scales.
#include "passes/quantise/scaled_codes.h"

#include <algorithm>
#include <ranges>

#include "core/types.h"
#include "passes/match.h"
#include "passes/quantise/quantised.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// The axis of a Reshape's operand that holds the same indices.
std::optional<std::int64_t> axis_before(Expr reshaped, std::int64_t axis) {
  const auto outer = [](Expr x, std::int64_t end) { return product(Dims(x.shape().begin(), x.shape().begin() + end)); };
  const Expr source = reshaped->input(0);
  for (std::int64_t i = 0; i < source.rank(); ++i) {
    if (source.shape()[i] == reshaped.shape()[axis] && outer(source, i) == outer(reshaped, axis)) return i;
  }
  return std::nullopt;
}

}  // namespace

std::optional<ScaledCodes> match_scaled_codes(const Node& product) {
  ScaledCodes found{.moves = {}, .centred = {}, .axis = product.op == Op::MatMul ? 1 : 0, .scales = {1}};
  std::int64_t first = 0;  // where output channel 0 lies on that axis
  std::int64_t step = 1;
  Expr x = without_float_casts(product.input(1));
  for (; x.is(Op::Transpose) || x.is(Op::Reshape) || x.is(Op::Slice); x = without_float_casts(x->input(0))) {
    if (!symbols_used(*x.node).empty()) return std::nullopt;
    found.moves.push_back(x);
    if (!found.axis) continue;
    if (x.is(Op::Slice)) {
      const std::int64_t stride = x->attributes.ints("steps")[*found.axis];
      first = x->attributes.dims("starts")[*found.axis].constant() + first * stride;
      step *= stride;
    } else {
      found.axis = x.is(Op::Reshape) ? axis_before(x, *found.axis) : x->attributes.ints("permutation")[*found.axis];
    }
  }
  if (!widened_codes(x)) return std::nullopt;
  found.centred = x;
  if (!x.is(Scalar::mul)) return found;
  found.centred = x->input(0);
  const std::vector<double> scales = numbers_along(x->input(1), found.axis);
  if (scales.empty()) return std::nullopt;
  found.scales.resize(scales.size() == 1 ? 1 : element_count(channel_shape(product)));
  for (std::int64_t i = 0; i < std::ssize(found.scales); ++i) {
    found.scales[i] = scales[scales.size() == 1 ? 0 : first + i * step];
  }
  return found;
}

std::vector<double> numbers_along(Expr x, std::optional<std::int64_t> axis) {
  const Tensor* tensor = tensor_of(unbroadcast(x));
  const bool suits = tensor && (tensor->size() == 1 || (axis && tensor->size() == tensor->shape().at(*axis)));
  return suits ? to_doubles(*tensor) : std::vector<double>();
}

Expr moved(Expr x, const Exprs& moves) {
  for (const Expr move : std::views::reverse(moves)) x = rebuild(*move.node, {x});
  return x;
}

Expr widened_codes(Expr x) {
  constexpr int most_steps = 16;
  for (int i = 0; i < most_steps && (x.is(Op::Map) || is_movement(x->op) || x.is(Op::Window)); ++i, x = x->input(0)) {
    const DataType from = x->input(0).element();
    if (x.is(Scalar::cast) && from != DataType::boolean && size_of(from) == 1 && size_of(x.element()) > 1) return x;
  }
  return {};
}

}  // namespace propfan::passes
