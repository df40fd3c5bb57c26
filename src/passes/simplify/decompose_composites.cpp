// Gives a back end the primitives of the composites that it does not claim.
#include "passes/simplify/decompose_composites.h"

#include "eval/evaluate.h"
#include "ir/decompose.h"
#include "passes/match.h"
#include "passes/recognise/norms_over_space.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

GraphPtr expand_composites(const Graph& graph, const NodePredicate& keep) {
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    const bool stays = !is_composite(node.op) || is_norm_over_space(node) || keep(node);
    if (stays) return Expr{};
    const Tensor* rows = node.op == Op::Dequantise ? tensor_of(node.input(0)) : nullptr;
    if (rows != nullptr) return constant(rewriter.graph(), eval::evaluate(node, {}, std::span(rows, 1))[0]);
    return decompose(node, rewriter.inputs(node));
  });
}

GraphPtr decompose_composites(const Graph& graph, const NodePredicate& keep) {
  return fold_constants(*expand_composites(graph, keep));
}

}  // namespace propfan::passes
