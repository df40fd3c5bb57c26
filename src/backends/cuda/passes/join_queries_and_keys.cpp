// A step turns its new queries and its new keys by the same angles. As parts of one Concat they are one launch.
#include "backends/cuda/passes/join_queries_and_keys.h"

#include <algorithm>

#include "passes/match.h"

namespace propfan::cuda {

using namespace ir;

namespace {

/// The kernel of a Norm takes in the work that follows it.
bool follows_norm(Expr x, int depth = 10) {
  if (x.is(Op::Norm)) return true;
  if (depth == 0 || (!x.is(Op::Map) && !is_movement(x->op))) return false;
  return std::ranges::any_of(x->inputs, [&](Expr input) { return follows_norm(input, depth - 1); });
}

/// Whether element-wise work makes it for its one reader, so that it would take a kernel of its own.
bool is_computed(const Uses& uses, Expr x) {
  while (uses.has_one_reader(x) && (x.is(Op::Reshape) || x.is(Op::Transpose) || passes::is_float_cast(x)))
    x = x->input(0);
  if (!uses.has_one_reader(x) || follows_norm(x)) return false;
  // A sum of two products is no bias that a MatMul would take.
  return x.is(Op::Concat) || (x.is(Scalar::add) && x->input(0).is(Scalar::mul) && x->input(1).is(Scalar::mul));
}

}  // namespace

GraphPtr join_queries_and_keys(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op != Op::CachedAttention) return {};
    if (!is_computed(rewriter.uses(), node.input(0)) || !is_computed(rewriter.uses(), node.input(1))) return {};
    Exprs inputs = rewriter.inputs(node);
    const Expr both = concat({inputs[0], inputs[1]}, 2);
    inputs[1] = slice_axis(both, 2, inputs[0].dim(2), inputs[1].dim(2));
    inputs[0] = slice_axis(both, 2, 0, inputs[0].dim(2));
    return passes::rebuild(node, inputs);
  });
}

}  // namespace propfan::cuda
