// Finds LayerNorm, RMSNorm and Softmax where a model spells them out. As composites they keep their statistics in
// float32 in any precision.
#include <cmath>

#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// The operand of a Reduce `op` over the last axis, else null.
Expr reduced_row(Expr x, std::string_view op) {
  const bool fits =
      x.is(Op::Reduce) && x->attributes.text("op") == op && x->attributes.ints("axes") == Ints{x.rank() - 1};
  return fits ? x->input(0) : Expr{};
}

/// For x - reduce(x): x.
Expr shifted_by(Expr difference, std::string_view op) {
  if (!difference.is(Scalar::sub)) return {};
  return reduced_row(unbroadcast(difference->input(1)), op) == difference->input(0) ? difference->input(0) : Expr{};
}

/// If `variance` is mean(x * x) + epsilon: that epsilon.
std::optional<double> epsilon_of(Expr variance, Expr x) {
  const auto is_mean_square = [&](Expr mean) {
    const Expr square = reduced_row(mean, "mean");
    return square.is(Scalar::mul) && square->input(0) == x && square->input(1) == x;
  };
  if (is_mean_square(variance)) return 0;
  for (int side = 0; side < 2 && variance.is(Scalar::add); ++side) {
    if (is_mean_square(variance->input(side))) return uniform_value(variance->input(1 - side));
  }
  return std::nullopt;
}

Expr recognise_norm(const Rewriter& rewriter, Expr root) {
  const bool divides = root.is(Scalar::div);
  for (int side = 0; side < (divides ? 1 : root.is(Scalar::mul) ? 2 : 0); ++side) {
    const Expr x = root->input(side);
    const Expr factor = unbroadcast(root->input(1 - side));
    if (!factor.is(divides ? Scalar::sqrt : Scalar::rsqrt)) continue;
    const std::optional<double> epsilon = epsilon_of(factor->input(0), x);
    if (!epsilon || !(*epsilon >= 0)) continue;
    const Expr uncentred = shifted_by(x, "mean");
    return norm(rewriter[uncentred ? uncentred : x], {}, {}, *epsilon, static_cast<bool>(uncentred));
  }
  return {};
}

Expr recognise_softmax(const Rewriter& rewriter, Expr root) {
  if (!root.is(Scalar::div) || !root->input(0).is(Scalar::exp)) return {};
  if (reduced_row(unbroadcast(root->input(1)), "add") != root->input(0)) return {};
  const Expr x = shifted_by(root->input(0)->input(0), "max");
  return x ? softmax(rewriter[x], -1) : Expr{};
}

/// For x / c, spelled either way, and a power of two c: x.
Expr before_division(Expr quotient, double divisor) {
  int exponent = 0;
  if (!quotient || std::frexp(divisor, &exponent) != 0.5) return {};
  if (quotient.is(Scalar::div) && is_number(quotient->input(1), divisor)) return quotient->input(0);
  return operand_beside(quotient, Scalar::mul, 1 / divisor);
}

/// A Softmax subtracts the largest score itself. CogView does so between a division and the product that undoes it.
Expr without_shift(const Rewriter& rewriter, const Node& softmax) {
  const Expr scores = softmax.input(0);
  if (softmax.attributes.integer("axis") != scores.rank() - 1) return {};
  Expr x = shifted_by(scores, "max");
  for (int side = 0; side < 2 && !x && scores.is(Scalar::mul); ++side) {
    x = before_division(shifted_by(scores->input(side), "max"), uniform_value(scores->input(1 - side)).value_or(0));
  }
  return x ? rebuild(softmax, {rewriter[x]}) : Expr{};
}

/// Takes a product with a vector into a Norm that has no scale, or a sum with one into a Norm that has no bias.
Expr absorb_vector(const Rewriter& rewriter, Expr root) {
  const std::size_t slot = root.is(Scalar::mul) ? 1 : root.is(Scalar::add) ? 2 : 0;
  for (int side = 0; slot != 0 && side < 2; ++side) {
    const Expr old = root->input(side);
    const Expr normed = rewriter[old];
    if (!normed.is(Op::Norm) || normed->inputs.size() > slot || only_reader(rewriter.uses(), old) != root) continue;
    const Expr vector = repeated_vector(rewriter[root->input(1 - side)], normed.dim(-1));
    if (!vector) continue;
    Exprs inputs = normed->inputs;
    inputs.resize(slot);
    inputs.push_back(reshape(vector, {normed.dim(-1)}));
    return rebuild(*normed.node, std::move(inputs));
  }
  return {};
}

}  // namespace

GraphPtr recognise_norms(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) {
    if (node.op == Op::Softmax) return without_shift(rewriter, node);
    if (node.op != Op::Map || !is_arithmetic_float(node.type().element)) return Expr{};
    for (const auto rule : {recognise_norm, recognise_softmax, absorb_vector}) {
      if (const Expr found = rule(rewriter, node.result())) return found;
    }
    return Expr{};
  });
}

}  // namespace propfan::passes
