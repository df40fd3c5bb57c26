// Turns a Reduce over a few elements into a Window, which a thread computes by itself inside any fused kernel.
#include <algorithm>

#include "backends/cuda/lowering.h"
#include "core/types.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cuda {

using namespace ir;

ir::GraphPtr pool_short_reductions(const Graph& graph) {
  constexpr std::int64_t most_elements = 16;
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op != Op::Reduce || !is_float(node.type().element)) return {};
    const std::string& op = node.attributes.text("op");
    const Ints& axes = node.attributes.ints("axes");
    const Expr x = rewriter[node.input(0)];
    // Along the last axis a row kernel loads vectors, and goes on with the result.
    if (op == "mul" || op == "min" || axes.empty() || axes.back() == x.rank() - 1) return {};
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
