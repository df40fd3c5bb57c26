// Replaces element-wise operations by cheaper ones, or by the forms that later rewrites look for.
#include <algorithm>
#include <limits>

#include "eval/evaluate.h"
#include "passes/match.h"
#include "passes/simplify/simplify.h"

namespace propfan::passes {

using namespace ir;

namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

Expr fold_numbers(Expr x) {
  const auto is_one_number = [](Expr input) { return tensor_of(input) && tensor_of(input)->size() == 1; };
  if (x.is(Scalar::check_index) || x.is(Scalar::cast) || !std::ranges::all_of(x->inputs, is_one_number)) return {};
  std::vector<Tensor> operands;
  for (const Expr input : x->inputs) operands.push_back(*tensor_of(input));
  return constant(x.graph(), eval::evaluate(*x.node, {}, operands)[0]);
}

/// Halves are not here: the root of minus infinity is NaN, while that power of it is infinity or 0.
Expr simplify_power(Expr base, double exponent) {
  if (exponent == 2) return base * base;
  if (exponent == 3) return base * base * base;
  if (exponent == 4) return (base * base) * (base * base);
  return exponent == -1 ? 1 / base : Expr{};
}

/// Whether no element is minus infinity, judging by the last few operations.
bool is_bounded_below(Expr x, int depth = 4) {
  if (const std::optional<double> number = uniform_value(x)) return *number >= 0;
  if (x.is(Scalar::abs) || x.is(Scalar::relu) || (x.is(Scalar::mul) && x->input(0) == x->input(1))) return true;
  const bool keeps_sign = x.is(Scalar::add) || x.is(Op::Reduce) || x.is(Op::Reshape) || x.is(Op::Broadcast);
  return keeps_sign && depth > 0 &&
         std::ranges::all_of(x->inputs, [&](Expr input) { return is_bounded_below(input, depth - 1); });
}

}  // namespace

Expr simplify_arithmetic(Expr x) {
  // An outer product has no sums.
  if (x.is(Op::MatMul) && x->input(0).dim(-1) == 1 && x->input(1).dim(-2) == 1 &&
      x->input(1).element() == x.element()) {
    return broadcast_to(x->input(0), x.shape()) * broadcast_to(x->input(1), x.shape());
  }
  if (!x.is(Op::Map)) return {};
  if (const Expr folded = fold_numbers(x)) return folded;
  if (!is_arithmetic_float(x.element())) return {};

  if (x.is(Scalar::pow)) {
    const std::optional<double> exponent = uniform_value(x->input(1));
    if (exponent == 0.5 && is_bounded_below(x->input(0))) return map(Scalar::sqrt, x->input(0));
    if (exponent == -0.5 && is_bounded_below(x->input(0))) return map(Scalar::rsqrt, x->input(0));
    return exponent ? simplify_power(x->input(0), *exponent) : Expr{};
  }
  if (x.is(Scalar::div) && is_number(x->input(0), 1) && x->input(1).is(Scalar::sqrt)) {
    return map(Scalar::rsqrt, x->input(1)->input(0));
  }
  if (const Expr operand = operand_beside(x, Scalar::min, infinity)) return operand;
  if (const Expr operand = operand_beside(x, Scalar::max, -infinity)) return operand;
  if (const Expr operand = operand_beside(x, Scalar::max, 0)) return map(Scalar::relu, operand);
  if (const Expr operand = operand_beside(x, Scalar::min, 6); operand.is(Scalar::relu)) {
    return map(Scalar::relu6, operand->input(0));
  }
  // A clip from 0 has one form.
  for (const double limit : {1, 6}) {
    const Expr operand = x.is(Scalar::relu) ? operand_beside(x->input(0), Scalar::min, limit) : Expr{};
    if (operand) return map(Scalar::min, map(Scalar::relu, operand), limit);
  }
  return {};
}

}  // namespace propfan::passes
