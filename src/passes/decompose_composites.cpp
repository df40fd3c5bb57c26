// Gives a back end the primitives of the composites that it does not claim.
#include "ir/decompose.h"
#include "ir/rewrite.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

GraphPtr decompose_composites(const Graph& graph, const NodePredicate& keep) {
  const GraphPtr decomposed = rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    return is_composite(node.op) && !keep(node) ? decompose(node, rewriter.inputs(node)) : Expr{};
  });
  return after("decompose_composites", fold_constants(*decomposed));
}

}  // namespace propfan::passes
