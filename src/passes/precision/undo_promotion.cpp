// An author who wants attention in float32 widens the scores' product too, and has weights that need that type.
#include "passes/precision/undo_promotion.h"

#include <algorithm>
#include <cstring>

#include "passes/match.h"
#include "passes/precision/magnitudes.h"
#include "passes/quantise/quantised_weights.h"

namespace propfan::passes {

using namespace ir;

namespace {

Expr before_movement(Expr x) {
  while (x.is(Op::Reshape) || x.is(Op::Transpose) || x.is(Op::Broadcast)) x = x->input(0);
  return x;
}

bool is_widened(Expr x, DataType half) { return widens_half(x) && x->input(0).element() == half; }

/// Softmax(float32(Q K) + mask) float32(V), perhaps with zeros for the rows that are NaN.
bool is_promoted_attention(Expr x, DataType half) {
  if (!x.is(Op::MatMul) || !is_widened(before_movement(x->input(1)), half)) return false;
  Expr weights = before_movement(x->input(0));
  if (weights.is(Scalar::select) && is_number(weights->input(1), 0)) weights = weights->input(2);
  if (!weights.is(Op::Softmax) || weights->attributes.flag("log") || !weights->input(0).is(Scalar::add)) return false;
  return std::ranges::any_of(weights->input(0)->inputs, [&](Expr term) {
    const Expr scores = before_movement(term);
    return is_widened(scores, half) && before_movement(scores->input(0)).is(Op::MatMul);
  });
}

/// In `half`, if they are quantised or it holds them exactly. Else null.
Expr narrow_weights(const Rewriter& rewriter, Expr weights, DataType half) {
  if (const Expr quantised = match_quantised_weights(weights); quantised && bound_of_weights(*quantised.node) < 65504) {
    const Attributes attributes = Attributes(quantised->attributes).set_type("type", half);
    return transpose(emit(rewriter.graph(), Op::Dequantise, rewriter.inputs(*quantised.node), attributes), {1, 0});
  }
  if (is_widened(weights, half) && tensor_of(weights->input(0)) != nullptr) return rewriter[weights->input(0)];
  const Tensor* wide = tensor_of(weights);
  if (wide == nullptr || wide->size() == 0) return {};
  const Tensor narrow = wide->converted(half);
  const bool is_exact = std::memcmp(narrow.converted(wide->type()).data(), wide->data(), wide->bytes()) == 0;
  return is_exact ? constant(rewriter.graph(), narrow) : Expr{};
}

/// The new value of `old` in `half`, cast before its movement, where that meets the cast that widened it.
Expr narrowed(const Rewriter& rewriter, Expr old, DataType half) {
  if (before_movement(old) != old) return rebuild(*old.node, {narrowed(rewriter, old->input(0), half)});
  return is_widened(rewriter[old], half) ? rewriter[old]->input(0) : cast(rewriter[old], half);
}

}  // namespace

Precision implied_precision(const Graph& imported, Precision asked) {
  if (asked != Precision::model) return asked;
  const std::vector<const Node*> products = products_of(imported);
  const auto is_promoted = [](const Node* node) { return is_promoted_attention(node->result(), DataType::float16); };
  const auto is_bfloat16 = [](const Node* node) { return node->type().element == DataType::bfloat16; };
  return std::ranges::any_of(products, is_promoted) && std::ranges::none_of(products, is_bfloat16) ? Precision::fp16
                                                                                                   : asked;
}

GraphPtr undo_promotion(const Graph& graph, DataType half, const PrecisionPlan& plan) {
  const Rule rule = [&](Rewriter& rewriter, const Node& node) {
    if (node.op != Op::MatMul || node.type().element != DataType::float32 || plan.of(node) == Precision::fp32)
      return Exprs{};
    const Expr source = before_movement(node.input(0));
    Expr right;
    if (is_promoted_attention(node.result(), half)) {
      right = narrowed(rewriter, node.input(1), half);
    } else if (is_promoted_attention(source, half) && is_widened(rewriter[source], half)) {
      right = narrow_weights(rewriter, node.input(1), half);
    }
    if (!right) return Exprs{};
    return Exprs{cast(rebuild(node, {narrowed(rewriter, node.input(0), half), right}), DataType::float32)};
  };
  const auto enter = [&](const Graph& inner) { return undo_promotion(inner, half, plan); };
  return rewrite(graph, {.rule = rule, .subgraph = enter});
}

}  // namespace propfan::passes
