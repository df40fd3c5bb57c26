// Lets a Conv add the zeros that a Pad put around its input, as models from TensorFlow write "same" padding.
#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

GraphPtr fold_padding(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) {
    if (node.op != Op::Conv || !node.input(0).is(Op::Pad)) return Expr{};
    const Expr padded = node.input(0);
    const Dims& before = padded->attributes.dims("before");
    const Dims& after = padded->attributes.dims("after");
    const bool is_spatial = before.front() == 0 && after.front() == 0 && before.back() == 0 && after.back() == 0;
    if (!is_spatial || !is_number(padded->input(1), 0)) return Expr{};

    Sliding sliding = Sliding::of(node);
    for (std::size_t axis = 0; axis < sliding.before.size(); ++axis) {
      sliding.before[axis] = sliding.before[axis] + before[axis + 1];
      sliding.after[axis] = sliding.after[axis] + after[axis + 1];
    }
    return conv(rewriter[padded->input(0)], rewriter[node.input(1)], sliding, node.attributes.integer("groups"));
  });
}

}  // namespace propfan::passes
