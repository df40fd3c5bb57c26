// Rebuilds a mask's expression twice: for the keys that a causal query sees, and for those that it does not. Each
// triangle in it, constant or made by comparing positions, is one number on either side.
#include "passes/recognise/causal_mask.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <unordered_map>

#include "core/types.h"
#include "passes/match.h"
#include "passes/simplify/affine.h"
#include "passes/simplify/simplify.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr int deepest_expression = 24;

struct Sides {
  Expr seen;
  Expr hidden;
};

Sides uniform_sides(Expr x, double seen, double hidden) {
  return {filled(x.graph(), x.element(), x.shape(), seen), filled(x.graph(), x.element(), x.shape(), hidden)};
}

/// Query i sees key j where i - j + lead >= 0.
std::optional<Sides> compared_positions(Expr x, const Dim& lead) {
  const std::optional<Affine> margin = margin_of(x);
  if (!margin || std::ranges::count(margin->steps, Dim(0)) != x.rank() - 2) return std::nullopt;
  const Dim& by_query = margin->steps[x.rank() - 2];
  const Dim& by_key = margin->steps[x.rank() - 1];
  if (by_query == 1 && by_key == -1 && margin->offset == lead) return uniform_sides(x, 1, 0);
  if (by_query == -1 && by_key == 1 && margin->offset == -lead - 1) return uniform_sides(x, 0, 1);
  return std::nullopt;
}

/// A constant of triangular matrices, or a block cut from it.
std::optional<Sides> constant_triangle(Expr x, Dim lead) {
  const Tensor* tensor = tensor_of(x.is(Op::Slice) ? x->input(0) : x);
  if (!tensor || tensor->size() == 0 || tensor->type() == DataType::string) return std::nullopt;
  const int rank = x.rank();
  if (x.is(Op::Slice)) {
    const Ints& steps = x->attributes.ints("steps");
    if (steps[rank - 2] != 1 || steps[rank - 1] != 1) return std::nullopt;
    lead = lead - x->attributes.dims("starts")[rank - 2] + x->attributes.dims("starts")[rank - 1];
  }
  if (!lead.is_constant()) return std::nullopt;
  const std::int64_t rows = tensor->shape()[rank - 2];
  const std::int64_t columns = tensor->shape()[rank - 1];
  std::vector<double> row(columns);
  std::optional<double> seen;
  std::optional<double> hidden;
  for (std::int64_t i = 0; i < tensor->size() / columns; ++i) {
    convert(tensor->data<std::byte>() + i * columns * size_of(tensor->type()), tensor->type(), row.data(),
            DataType::float64, columns);
    for (std::int64_t j = 0; j < columns; ++j) {
      std::optional<double>& side = j <= i % rows + lead.constant() ? seen : hidden;
      // A double does not hold every large integer.
      if (side.value_or(row[j]) != row[j] || (!is_float(x.element()) && std::abs(row[j]) > 1e15)) return std::nullopt;
      side = row[j];
    }
  }
  return seen && hidden ? std::optional(uniform_sides(x, *seen, *hidden)) : std::nullopt;
}

class Splitter {
 public:
  explicit Splitter(Expr mask) : queries_(mask.dim(-2)), keys_(mask.dim(-1)) {}

  Sides split(Expr x, int depth) {
    if (depth == 0 || !spans_scores(x) || x->types.size() != 1) return {x, x};
    if (const auto found = done_.find(x.node); found != done_.end()) return found->second;
    std::optional<Sides> sides = compared_positions(x, keys_ - queries_);
    if (!sides) sides = constant_triangle(x, keys_ - queries_);
    return done_[x.node] = sides ? *sides : split_operands(x, depth);
  }

 private:
  [[nodiscard]] bool spans_scores(Expr x) const { return x.rank() >= 2 && x.dim(-2) == queries_ && x.dim(-1) == keys_; }

  Sides split_operands(Expr x, int depth) {
    if (!x.is(Op::Map) && !x.is(Op::Broadcast) && !x.is(Op::Reshape)) return {x, x};
    Exprs seen;
    Exprs hidden;
    for (const Expr input : x->inputs) {
      const Sides sides = split(input, depth - 1);
      seen.push_back(sides.seen);
      hidden.push_back(sides.hidden);
    }
    if (seen == hidden) return {x, x};
    return {simplified(rebuild(*x.node, seen)), simplified(rebuild(*x.node, hidden))};
  }

  Dim queries_;
  Dim keys_;
  std::unordered_map<const Node*, Sides> done_;
};

/// Masks hold no NaN and no positive infinity, so minus infinity absorbs whatever is added to it.
bool is_minus_infinity(Expr x, int depth = 4) {
  if (is_number(x, -std::numeric_limits<double>::infinity())) return true;
  if (depth == 0) return false;
  x = unbroadcast(x);
  const auto operand = [&](int index) { return is_minus_infinity(x->input(index), depth - 1); };
  if (x.is(Scalar::add) || x.is(Scalar::min)) return operand(0) || operand(1);
  if (x.is(Scalar::select)) return operand(1) && operand(2);
  return is_float_cast(x) && operand(0);
}

}  // namespace

double hiding_value(DataType type) { return type == DataType::float16 ? -65504 : -1e9; }

bool is_masking(double number, DataType type) { return number <= hiding_value(type); }

std::optional<Expr> without_causal_part(Expr mask) {
  const Sides sides = Splitter(mask).split(mask, deepest_expression);
  if (sides.seen == sides.hidden) return std::nullopt;
  const bool is_only_causal = is_number(sides.seen, 0);
  if (is_minus_infinity(sides.hidden)) return is_only_causal ? Expr{} : sides.seen;
  // A finite number hides a key only if the query sees another. One that sees only padding attends to all keys alike,
  // later ones included, so with padding the mask stays whole.
  const bool each_sees_a_key = less_equal(mask.dim(-2), mask.dim(-1)) == 1;
  if (is_only_causal && each_sees_a_key && is_masking(uniform_value(sides.hidden).value_or(0), mask.element()))
    return Expr{};
  return std::nullopt;
}

}  // namespace propfan::passes
