// Finds activations of the form x * (a + b * gate(p(x))), however their factors and terms are ordered and grouped, by
// expanding the arithmetic around the gate into a polynomial.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/types.h"
#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// Item [g][n] is the coefficient of gate^g * x^n.
using Polynomial = std::array<std::array<double, 4>, 2>;

struct Form {
  Scalar result;
  Scalar gate;                     // `min` stands for a clip to [0, 1]
  std::array<double, 4> argument;  // of the gate, by powers of x
  double plain;                    // the result is x * (plain + gated * gate)
  double gated;
};

constexpr double root_two_over_pi = 0.7978845608028654;
constexpr std::array forms = {
    Form{Scalar::gelu, Scalar::erf, {0, 0.7071067811865476}, 0.5, 0.5},
    Form{Scalar::gelu_tanh, Scalar::tanh, {0, root_two_over_pi, 0, 0.044715 * root_two_over_pi}, 0.5, 0.5},
    Form{Scalar::silu, Scalar::sigmoid, {0, 1}, 0, 1},
    Form{Scalar::hard_swish, Scalar::relu6, {3, 1}, 0, 1.0 / 6},
    Form{Scalar::hard_swish, Scalar::min, {0.5, 1.0 / 6}, 0, 1},
};

/// A few roundings of a constant in that type.
double tolerance(DataType type) {
  return type == DataType::float64 ? 1e-14 : type == DataType::float32 ? 1e-6 : type == DataType::float16 ? 1e-3 : 8e-3;
}

bool is_arithmetic(Expr x) { return x.is(Scalar::add) || x.is(Scalar::sub) || x.is(Scalar::mul) || x.is(Scalar::div); }

std::optional<Polynomial> multiply(const Polynomial& a, const Polynomial& b) {
  Polynomial result{};
  for (std::size_t i = 0; i < 8; ++i) {
    for (std::size_t j = 0; j < 8; ++j) {
      const double term = a[i / 4][i % 4] * b[j / 4][j % 4];
      if (term == 0) continue;
      if (i / 4 + j / 4 > 1 || i % 4 + j % 4 > 3) return std::nullopt;
      result[i / 4 + j / 4][i % 4 + j % 4] += term;
    }
  }
  return result;
}

std::optional<Polynomial> expand(Expr value, Expr x, Expr gate, int depth) {
  if (value == x) return Polynomial{{{0, 1}}};
  if (value == gate) return Polynomial{{{}, {1}}};
  if (const std::optional<double> number = uniform_value(value)) return Polynomial{{{*number}}};
  if (depth == 0 || !is_arithmetic(value)) return std::nullopt;
  std::optional<Polynomial> a = expand(value->input(0), x, gate, depth - 1);
  if (!a) return std::nullopt;
  if (value.is(Scalar::div)) {
    const std::optional<double> divisor = uniform_value(value->input(1));
    return divisor ? multiply(*a, {{{1 / *divisor}}}) : std::nullopt;
  }
  const std::optional<Polynomial> b = expand(value->input(1), x, gate, depth - 1);
  if (!b) return std::nullopt;
  if (value.is(Scalar::mul)) return multiply(*a, *b);
  for (std::size_t i = 0; i < 8; ++i) (*a)[i / 4][i % 4] += (value.is(Scalar::sub) ? -1 : 1) * (*b)[i / 4][i % 4];
  return a;
}

bool is_near(const std::optional<Polynomial>& found, const Polynomial& wanted, DataType type) {
  for (std::size_t i = 0; found && i < 8; ++i) {
    const double expected = wanted[i / 4][i % 4];
    if (!(std::abs((*found)[i / 4][i % 4] - expected) <= tolerance(type) * std::abs(expected))) return false;
  }
  return found.has_value();
}

Expr argument_of(Expr gate) {
  if (!gate.is(Scalar::min)) return gate->input(0);
  const Expr below_one = operand_beside(gate, Scalar::min, 1);
  return below_one.is(Scalar::relu) ? below_one->input(0) : Expr{};
}

void collect_operands(Expr value, int depth, Exprs& found) {
  if (depth == 0 || !is_arithmetic(value)) return;
  for (const Expr operand : value->inputs) {
    if (std::ranges::count(found, operand) == 0 && !uniform_value(operand)) found.push_back(operand);
    collect_operands(operand, depth - 1, found);
  }
}

Expr recognise(Rewriter& rewriter, const Node& node) {
  const Expr root = node.result();
  if (!is_arithmetic(root) || !is_arithmetic_float(root.element())) return {};
  constexpr int outer_depth = 3;
  constexpr int inner_depth = 6;
  Exprs operands;
  collect_operands(root, outer_depth, operands);
  for (const Form& form : forms) {
    for (const Expr gate : operands) {
      const Expr argument = gate.is(form.gate) ? argument_of(gate) : Expr{};
      if (!argument) continue;
      for (const Expr x : operands) {
        if (!is_near(expand(root, x, gate, outer_depth), {{{0, form.plain}, {0, form.gated}}}, root.element()))
          continue;
        const std::optional<Polynomial> inner = expand(argument, x, {}, inner_depth);
        if (is_near(inner, {form.argument}, root.element())) return map(form.result, rewriter[x]);
        // x * sigmoid(k * x) is silu(k * x) / k, and both factors can go into the weights on either side.
        const double k = inner ? (*inner)[0][1] : 0;
        if (form.result == Scalar::silu && k > 1 && k <= 2 && is_near(inner, {{{0, k}}}, root.element()) &&
            !is_half(root.element())) {
          return map(Scalar::silu, rewriter[x] * k) * (1 / k);
        }
      }
    }
  }
  return {};
}

}  // namespace

GraphPtr recognise_activations(const Graph& graph) { return rewrite_values(graph, recognise); }

}  // namespace propfan::passes
