// Computes float16 and bfloat16 graphs in float32, which is all that most processors have.
#include <algorithm>

#include "backends/cpu/lower.h"
#include "backends/cpu/weight_views.h"
#include "core/types.h"
#include "ir/build.h"
#include "ir/product.h"
#include "ir/rewrite.h"

namespace propfan::cpu {

using namespace ir;

namespace {

bool is_arithmetic(const Node& node) {
  if (node.op == Op::Map) return node.scalar != Scalar::bitcast;
  return node.op == Op::Reduce || node.op == Op::Window || node.op == Op::MatMul || node.op == Op::Conv ||
         is_composite(node.op) || node.op == Op::CachedAttention;
}

bool is_half_tensor(Expr x) { return x && x.type().is_tensor() && is_half(x.element()); }

/// An 8-bit product can give float32 instead, but not take it as its residual.
Exprs widen_result(Rewriter& rewriter, const Node& node) {
  const Exprs inputs = rewriter.inputs(node);
  const ProductTerms old = terms_of(node);
  ProductTerms terms = old.on(inputs);
  if (old.residual) terms.residual = cast(terms.residual, old.residual.element());
  if (is_half(terms.type)) terms.type = DataType::float32;
  return {make_product(core_of(node)->op, inputs[0], inputs[1], node.attributes, terms)};
}

/// The new value of a half is a float32 once arithmetic has touched it. Until then it is moved about as it is, so that
/// an embedding table or a cache of keys is never widened as a whole.
Exprs widen_node(Rewriter& rewriter, const Node& node, const runtime::BackendOptions& options) {
  if (is_8_bit_product(node)) return widen_result(rewriter, node);
  if (node.op == Op::View && is_weight_view(node.result())) {
    const Attributes as_floats = Attributes(node.attributes).set_type("type", DataType::float32);
    return rewriter.graph().add(Op::View, rewriter.inputs(node), as_floats).results();
  }
  if (node.op == Op::Map && node.scalar == Scalar::cast && options.guards(node)) {
    return {cast(rewriter[node.input(0)], DataType::float32)};
  }
  if (std::ranges::none_of(node.inputs, is_half_tensor)) return {};
  const auto is_widened = [&](Expr old) { return is_half_tensor(old) && !is_half_tensor(rewriter[old]); };
  const bool picks = node.op == Op::Sort || node.op == Op::ArgReduce || node.op == Op::Scatter;
  const bool moves = is_movement(node.op) || node.op == Op::Gather || (picks && options.guards(*node.input(0).node));
  const bool wide = is_arithmetic(node) || (moves && std::ranges::any_of(node.inputs, is_widened));
  Exprs inputs = rewriter.inputs(node);
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const Expr old = node.inputs[index];
    if (is_half_tensor(old)) inputs[index] = cast(inputs[index], wide ? DataType::float32 : old.element());
  }
  return rewriter.copy(node, std::move(inputs));
}

}  // namespace

GraphPtr widen_halves(const Graph& graph, const runtime::BackendOptions& options) {
  const Rule rule = [&](Rewriter& rewriter, const Node& node) { return widen_node(rewriter, node, options); };
  const auto restore = [](const Port& old, Expr value) {
    return is_half_tensor(old.value) ? cast(value, old.value.element()) : value;
  };
  return rewrite(graph, {.rule = rule, .output = restore});
}

}  // namespace propfan::cpu
