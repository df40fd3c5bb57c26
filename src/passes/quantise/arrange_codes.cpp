// Brings the products of a model that is already quantised into the one form that fuse_quantised matches.
#include <algorithm>
#include <map>
#include <utility>

#include "core/types.h"
#include "eval/evaluate.h"
#include "passes/match.h"
#include "passes/precision/precision.h"
#include "passes/quantise/quantised.h"
#include "passes/quantise/scaled_codes.h"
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

/// The values of `centred` in the new graph, if that type has every one of them. Else null.
Expr as_codes(const Rewriter& rewriter, Expr centred, DataType type) {
  if (const Tensor* zeros = centred.is(Scalar::sub) ? tensor_of(unbroadcast(centred->input(1))) : nullptr) {
    if (std::ranges::count(to_doubles(*zeros), 0) == zeros->size()) centred = centred->input(0);
  }
  if (centred.is(Scalar::cast) && tensor_of(centred->input(0)) && centred->input(0).element() == type) {
    return rewriter[centred->input(0)];
  }
  const std::optional<Tensor> values = eval::constant_value(centred);
  if (!values || values->type() != DataType::float32) return {};
  const Tensor codes = values->converted(type);
  const auto numbers = [](const Tensor& x) { return std::span(x.data<const float>(), x.size()); };
  const bool is_exact = std::ranges::equal(numbers(*values), numbers(codes.converted(DataType::float32)));
  return is_exact ? constant(rewriter.graph(), codes) : Expr{};
}

}  // namespace

GraphPtr arrange_codes(const Graph& graph, bool unpacks) {
  std::map<std::pair<int, DataType>, Expr> made;  // by the node of the centred codes, which products may share
  const GraphPtr arranged = rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    const std::optional<Decoded> operand = is_plain_product(node) ? match_decoded(node.input(0)) : std::nullopt;
    std::optional<ScaledCodes> weights =
        operand && !match_quantised_product(node) ? match_scaled_codes(node) : std::nullopt;
    if (!weights || (!unpacks && widened_codes(weights->centred).shape() != weights->centred.shape())) return {};
    const DataType type = signed_code_type(operand->encoding.type);
    const auto [place, is_new] = made.try_emplace({weights->centred->id, type});
    if (is_new) place->second = as_codes(rewriter, weights->centred, type);
    if (!place->second) return {};
    absorb_sources(rewriter.graph(), node.input(1));
    const Shape shape = channel_shape(node);
    weights->scales.resize(element_count(shape), double{weights->scales.front()});
    const Expr scales = constant(rewriter.graph(), make_tensor(DataType::float32, shape, weights->scales));
    return rebuild(
        node, {rewriter[node.input(0)], decode(moved(place->second, weights->moves), scales, node.type().element)});
  });
  return made.empty() ? arranged : fold_for_storage(*arranged);
}

GraphPtr dequantise_integer_products(const Graph& graph, const PrecisionPlan& plan) {
  if (plan.precision != Precision::int8) return rewrite(graph, {});
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op != Op::Map || node.scalar != Scalar::cast || node.type().element != DataType::float32) return {};
    return node.input(0).element() == DataType::int32 ? real_sums(rewriter, plan, node.input(0)) : Expr{};
  });
}

}  // namespace propfan::passes
