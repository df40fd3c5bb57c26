// Applies the identities of passes/simplify/simplify.h to a value or to a whole graph.
#include "passes/simplify/simplify.h"

#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

Expr simplified(Expr x) {
  if (x.is(Op::Broadcast)) {
    const Expr source = simplified(x->input(0));
    return source == x->input(0) ? x : broadcast_to(source, x.shape());
  }
  for (const auto identity : {simplify_arithmetic, simplify_layout, simplify_indexing, simplify_scatter}) {
    if (const Expr simpler = identity(x); simpler && simpler != x) return simplified(simpler);
  }
  return x;
}

GraphPtr simplify(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) {
    const bool is_indexing = node.op == Op::Gather || node.op == Op::Scatter;
    if (node.op != Op::Map && !is_indexing && node.op != Op::MatMul && !is_movement(node.op)) return Expr{};
    return simplified(rewriter.copy(node, rewriter.inputs(node))[0]);
  });
}

}  // namespace propfan::passes
