// Pads the depth of 8-bit products to whole chunks of 16 bytes.
#include "backends/cuda/driver/kernel_launch.h"
#include "backends/cuda/passes/lowering.h"
#include "ir/build.h"
#include "ir/product.h"
#include "ir/rewrite.h"

namespace propfan::cuda {

ir::GraphPtr align_codes(const ir::Graph& graph) {
  return ir::rewrite_values(graph, [&](ir::Rewriter& rewriter, const ir::Node& node) -> ir::Expr {
    if (!is_8_bit_product(node) || (is_conv(node) && node.attributes.integer("groups") != 1)) return {};
    const std::int64_t depth = node.inputs[1].dim(is_conv(node) ? -1 : 0).constant();
    if (depth % 16 == 0) return {};
    const auto padded = [&](ir::Expr x, int axis) {
      Dims after(x.rank());
      after[axis] = round_up(depth, 16) - depth;
      return pad(x, Dims(x.rank()), after);
    };
    const ir::Exprs inputs = rewriter.inputs(node);
    return make_product(core_of(node)->op, padded(inputs[0], inputs[0].rank() - 1),
                        padded(inputs[1], is_conv(node) ? inputs[1].rank() - 1 : 0), node.attributes,
                        terms_of(node).on(inputs));
  });
}

}  // namespace propfan::cuda
