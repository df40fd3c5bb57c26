// Turns a Reduce over a few elements into a Window, which a thread computes by itself inside any fused kernel.
#include <algorithm>

#include "backends/cuda/passes/lowering.h"
#include "core/types.h"
#include "ir/build.h"
#include "ir/rewrite.h"
#include "passes/fuse/regions.h"

namespace propfan::cuda {

using namespace ir;

namespace {

/// Whether Maps and Reshapes make it from a tensor whose last axis was another.
bool is_transposed(Expr x, int depth = 4) {
  if (passes::moves_last_axis(*x.node)) return true;
  return depth > 0 && (x.is(Op::Map) || x.is(Op::Reshape)) &&
         std::ranges::any_of(x->inputs, [&](Expr input) { return is_transposed(input, depth - 1); });
}

/// A row kernel loads vectors along the last axis if that is contiguous, and goes on with the result.
bool suits_row_kernel(const Node& reduce, const Uses& uses) {
  const auto spreads = [](const Node* reader) { return reader->op == Op::Broadcast; };
  return !is_transposed(reduce.input(0)) || !uses.has_one_reader(reduce.input(0)) ||
         std::ranges::any_of(uses.readers(reduce), spreads);
}

}  // namespace

ir::GraphPtr pool_short_reductions(const Graph& graph) {
  constexpr std::int64_t most_elements = 16;
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op != Op::Reduce || !is_float(node.type().element)) return {};
    const std::string& op = node.attributes.text("op");
    const Ints& axes = node.attributes.ints("axes");
    if (op == "mul" || op == "min" || axes.empty()) return {};
    Expr x = rewriter[node.input(0)];
    if (axes.back() == x.rank() - 1) {
      if (suits_row_kernel(node, rewriter.uses())) return {};
      x = unsqueeze(x, x.rank());
    }
    Dims kernel(x.shape().size() - 1, 1);
    for (const std::int64_t axis : axes) kernel[axis] = x.dim(axis);
    const Dim count = product(kernel);
    if (!is_static(kernel) || count == 0 || count.constant() > most_elements) return {};
    const Ints sizes = evaluate(kernel, {});
    const Sliding apart{sizes, Ints(sizes.size(), 1), Dims(sizes.size()), Dims(sizes.size())};
    return reshape(window(unsqueeze(x, 0), op, sizes, apart), node.type().shape);
  });
}

}  // namespace propfan::cuda
