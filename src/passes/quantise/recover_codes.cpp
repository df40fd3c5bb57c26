// Brings the products of a model that is already quantised into the one form that fuse_quantised matches.
#include <algorithm>

#include "core/types.h"
#include "eval/evaluate.h"
#include "passes/match.h"
#include "passes/precision/precision.h"
#include "passes/quantise/quantised.h"
#include "passes/quantise/weight_codes.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// The float32 twin of int32 codes less a constant zero point. Null for anything else.
Expr centred_codes(const Rewriter& rewriter, Expr x) {
  if (x.is(Op::Transpose) || x.is(Op::Reshape)) {
    const Expr source = centred_codes(rewriter, x->input(0));
    return source ? rebuild(*x.node, {source}) : Expr{};
  }
  const std::optional<double> zero = x.is(Scalar::sub) ? uniform_value(x->input(1)) : std::nullopt;
  if (zero) x = x->input(0);
  if (!x.is(Scalar::cast) || !is_code_type(x->input(0).element())) return {};
  return cast(rewriter[x->input(0)], DataType::float32) - zero.value_or(0);
}

/// The float32 twin of the int32 sums of a product with constant weights, perhaps with a bias. Null for anything else.
Expr real_sums(const Rewriter& rewriter, const PrecisionPlan& plan, Expr x) {
  if (!only_reader(rewriter.uses(), x)) return {};
  if (x.is(Scalar::add) && tensor_of(unbroadcast(x->input(1)))) {
    const Expr sums = real_sums(rewriter, plan, x->input(0));
    return sums ? sums + cast(rewriter[x->input(1)], DataType::float32) : Expr{};
  }
  if (!x.is(Op::Conv) && !(x.is(Op::MatMul) && x->input(1).rank() == 2)) return {};
  const Expr operand = plan.of(*x.node) == Precision::int8 ? centred_codes(rewriter, x->input(0)) : Expr{};
  const std::optional<Tensor> weights = operand ? eval::constant_value(x->input(1)) : std::nullopt;
  if (!weights) return {};
  const auto fits = [](std::int32_t weight) { return weight >= -128 && weight <= 127; };
  if (!std::ranges::all_of(std::span(weights->data<const std::int32_t>(), weights->size()), fits)) return {};
  absorb_sources(rewriter.graph(), x);
  const Expr codes = constant(rewriter.graph(), weights->converted(DataType::int8));
  return rebuild(*x.node, {operand, cast(codes, DataType::float32)});
}

/// For weights that are dequantised from int8 and then moved: the same, with the codes and scales moved instead.
Expr moved_before_decoding(const Rewriter& rewriter, Expr weights) {
  const Expr move = weights.is(Op::Transpose) || weights.is(Op::Reshape) ? weights : Expr{};
  const Expr real = move ? move->input(0) : weights;
  if (!real.is(Scalar::mul) || real.element() != DataType::float32 || real.rank() != weights.rank()) return {};
  Expr scale = unbroadcast(real->input(1));
  Expr wide = real->input(0);
  if (const Tensor* zeros = wide.is(Scalar::sub) ? tensor_of(unbroadcast(wide->input(1))) : nullptr) {
    if (std::ranges::count(to_doubles(*zeros), 0) == zeros->size()) wide = wide->input(0);
  }
  if (!wide.is(Scalar::cast) || !tensor_of(wide->input(0)) || wide->input(0).element() != DataType::int8) return {};
  if (!tensor_of(scale) || scale.rank() != real.rank()) return {};
  // A Reshape leaves the scales in place only if they run along a first axis that it keeps.
  if (move.is(Op::Reshape) && (move.dim(0) != real.dim(0) || product(scale.shape()) != scale.dim(0))) return {};
  const auto moved = [&](Expr x) { return move ? rebuild(*move.node, {rewriter[x]}) : rewriter[x]; };
  absorb_sources(rewriter.graph(), real);
  scale = move.is(Op::Transpose) ? moved(scale) : rewriter[scale];
  return cast(moved(wide->input(0)), DataType::float32) * scale;
}

}  // namespace

GraphPtr arrange_codes(const Graph& graph) {
  bool found = false;
  GraphPtr arranged = rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    if (!is_plain_product(node) || !match_decoded(node.input(0)) || match_quantised_product(node)) return {};
    const Expr weights = moved_before_decoding(rewriter, node.input(1));
    found = found || weights;
    return weights ? rebuild(node, {rewriter[node.input(0)], weights}) : Expr{};
  });
  return found ? fold_for_storage(*arranged) : arranged;
}

GraphPtr dequantise_integer_products(const Graph& graph, const PrecisionPlan& plan) {
  if (plan.precision != Precision::int8) return rewrite(graph, {});
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op != Op::Map || node.scalar != Scalar::cast || node.type().element != DataType::float32) return {};
    return node.input(0).element() == DataType::int32 ? real_sums(rewriter, plan, node.input(0)) : Expr{};
  });
}

GraphPtr recover_codes(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    if (!is_plain_product(node) || !node.input(1).is(Op::Constant)) return {};
    const std::optional<Decoded> operand = match_decoded(node.input(0));
    const auto weights = operand ? exact_codes(node, signed_code_type(operand->encoding.type)) : std::nullopt;
    return weights ? rebuild(node, {rewriter[node.input(0)], weights->decoded(rewriter.graph(), node)}) : Expr{};
  });
}

}  // namespace propfan::passes
