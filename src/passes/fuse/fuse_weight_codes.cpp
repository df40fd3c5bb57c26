// Moves the Dequantise of a product's weights into the product.
#include "passes/fuse/fuse_weight_codes.h"

#include "passes/match.h"
#include "passes/quantise/quantised_weights.h"

namespace propfan::passes {

using namespace ir;

GraphPtr fuse_weight_codes(const Graph& graph, const WeightCodesPredicate& accepts) {
  const auto rule = [&](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op != Op::MatMul) return {};
    const Expr weights = match_quantised_weights(node.input(1));
    if (!weights || !accepts(node, QuantisedRows::read(weights->attributes))) return {};
    absorb_sources(rewriter.graph(), weights);
    // The graph requires this size already, but the operand's type need not state it.
    Dims shape = node.input(0).shape();
    shape.back() = weights.dim(1);
    const Exprs inputs = {reshape(rewriter[node.input(0)], shape), rewriter[weights->input(0)]};
    return rewriter.graph().add(Op::MatMul, inputs, product_attributes(*weights.node)).result();
  };
  return rewrite_values(graph, rule);
}

}  // namespace propfan::passes
