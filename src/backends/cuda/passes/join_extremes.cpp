// The least element is the greatest of the negated ones, so both come from one Reduce.
#include "backends/cuda/passes/join_extremes.h"

#include <algorithm>

#include "core/types.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cuda {

using namespace ir;

namespace {

/// Each has a block, and the readers join them. With one, all but the smallest tensors would need a second kernel.
constexpr std::int64_t most_parts = 4;

bool finds_extreme(const Node& node, std::string_view op) {
  return node.op == Op::Reduce && node.attributes.text("op") == op && node.type().element == DataType::float32 &&
         product(node.type().shape) == 1;
}

}  // namespace

GraphPtr join_extremes(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    const bool is_least = finds_extreme(node, "min");
    if (!is_least && !finds_extreme(node, "max")) return {};
    const Expr x = node.input(0);
    const auto finds_other = [&](const Node* other) {
      return finds_extreme(*other, is_least ? "max" : "min") && other->input(0) == x;
    };
    if (std::ranges::none_of(rewriter.uses().readers(*x.node), finds_other)) return {};
    const Dim count = product(x.shape());
    const std::int64_t parts = count.known_divisor() % (4 * most_parts) == 0 ? most_parts : 1;
    const Expr signs = constant(rewriter.graph(), make_tensor(DataType::float32, {2, 1, 1}, {-1, 1}));
    const Expr both = reduce(reshape(rewriter[x], {1, parts, floor_div(count, parts)}) * signs, {2}, "max");
    Expr own;
    for (std::int64_t part = 0; part < parts; ++part) {
      const Expr top = reshape(slice(both, {is_least ? 0 : 1, part, 0}, {1, 1, 1}, {1, 1, 1}), node.type().shape);
      own = own ? map(Scalar::max, own, top) : top;
    }
    return is_least ? -own : own;
  });
}

}  // namespace propfan::cuda
