// Gives attention in 16 bits the head sizes that the kernels on tensor cores take.
#include "backends/cuda/driver/kernel_launch.h"
#include "backends/cuda/passes/lowering.h"
#include "core/types.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cuda {

ir::GraphPtr fit_heads(const ir::Graph& graph, const Gpu& gpu) {
  constexpr std::int64_t most_values = 256;
  constexpr std::int64_t largest = 512;
  const auto rule = [&](ir::Rewriter& rewriter, const ir::Node& node) -> ir::Expr {
    if (node.op != ir::Op::Attention || !is_half(node.type().element) || node.attributes.real("scale") <= 0) return {};
    if (!gpu.multiplies(node.type().element)) return {};
    const Dim& depth = node.inputs[0].dim(3);
    const Dim& values = node.inputs[2].dim(3);
    const auto fits = [&](const Dim& size) { return size.is_constant() && size != 0 && size.constant() <= largest; };
    if (!fits(depth) || !fits(values)) return {};
    if (depth.constant() % 8 == 0 && values.constant() % 8 == 0 && values.constant() <= most_values) return {};

    const auto padded = [](ir::Expr x) {
      return pad(x, Dims(4), {0, 0, 0, round_up(x.dim(3).constant(), 8) - x.dim(3).constant()});
    };
    ir::Exprs inputs = rewriter.inputs(node);
    for (std::size_t i = 0; i < 3; ++i) inputs[i] = padded(inputs[i]);
    const ir::Expr all = inputs[2];
    const std::int64_t width = all.dim(3).constant();
    // A warp's registers hold no more columns, so the scores are computed twice.
    const std::int64_t each = round_up(width > most_values ? width / 2 : width, 8);
    ir::Exprs parts;
    for (std::int64_t first = 0; first < width; first += each) {
      inputs[2] = slice_axis(all, 3, first, std::min(each, width - first));
      parts.push_back(emit(rewriter.graph(), ir::Op::Attention, inputs, node.attributes));
    }
    return slice_axis(concat(parts, 3), 3, 0, values);
  };
  return rewrite_values(graph, rule);
}

}  // namespace propfan::cuda
