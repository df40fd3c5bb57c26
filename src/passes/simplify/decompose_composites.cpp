// Gives a back end the primitives of the composites that it does not claim.
#include "ir/decompose.h"
#include "ir/rewrite.h"
#include "passes/recognise/norms_over_space.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

GraphPtr decompose_composites(const Graph& graph, const NodePredicate& keep) {
  const GraphPtr decomposed = rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    const bool stays = !is_composite(node.op) || is_norm_over_space(node) || keep(node);
    return stays ? Expr{} : decompose(node, rewriter.inputs(node));
  });
  return after("decompose_composites", fold_constants(*decomposed));
}

}  // namespace propfan::passes
