// The maximum over a box is one over its first axis of those over the others, which takes far fewer loads.
#include <algorithm>
#include <numeric>

#include "backends/cuda/passes/lowering.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cuda {

using namespace ir;

namespace {

/// Up to 5 by 5, the loads cost less than another kernel.
constexpr std::int64_t most_taps = 25;

}  // namespace

GraphPtr separate_pools(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op != Op::Window || node.attributes.text("op") != "max") return {};
    Ints kernel = node.attributes.ints("kernel");
    Sliding rest = Sliding::of(node);
    const std::int64_t taps = std::reduce(kernel.begin(), kernel.end(), std::int64_t{1}, std::multiplies<>());
    if (taps <= most_taps || kernel[0] == 1 || kernel[0] == taps || std::ranges::max(rest.strides) > 1) return {};
    Ints line(kernel.size(), 1);
    Sliding first{line, line, Dims(line.size()), Dims(line.size())};
    std::swap(line[0], kernel[0]);
    std::swap(first.dilations[0], rest.dilations[0]);
    std::swap(first.before[0], rest.before[0]);
    std::swap(first.after[0], rest.after[0]);
    return window(window(rewriter[node.input(0)], "max", line, first), "max", kernel, rest);
  });
}

}  // namespace propfan::cuda
