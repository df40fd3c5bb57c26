// Rewrites a Conv on a few channels as one on blocks of pixels.
#include "backends/cuda/passes/lowering.h"
#include "backends/cuda/tactic.h"
#include "backends/cuda/tactics/plane.h"
#include "core/types.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cuda {
namespace {

/// [N, H, W, C], padded or cropped to `rows` x `columns` blocks, to [N, rows, columns, a multiple of 16 bytes].
ir::Expr to_blocks(ir::Expr x, const Plane& plane, const Dim& top, const Dim& left, const Dim& rows,
                   const Dim& columns) {
  const std::int64_t high = plane.y.stride;
  const std::int64_t wide = plane.x.stride;
  const std::int64_t channels = x.dim(3).constant();
  std::int64_t padded = channels;
  while (high * wide * padded * static_cast<std::int64_t>(size_of(x.element())) % 16 != 0) ++padded;
  x = pad(x, {0, top, left, 0}, {0, rows * high - x.dim(1) - top, columns * wide - x.dim(2) - left, padded - channels});
  x = transpose(reshape(x, {x.dim(0), rows, high, columns, wide, padded}), {0, 1, 3, 2, 4, 5});
  return reshape(x, {x.dim(0), rows, columns, high * wide * padded});
}

}  // namespace

ir::GraphPtr block_narrow_convs(const ir::Graph& graph, Precision precision) {
  return ir::rewrite_values(graph, [&](ir::Rewriter& rewriter, const ir::Node& node) -> ir::Expr {
    const std::optional<Plane> plane = plane_of(node);
    if (!plane || !uses_tensor_cores(node, precision) || node.inputs[0].rank() != 4) return {};
    const Dim& channels = node.inputs[0].dim(3);
    if (node.attributes.integer("groups") != 1 || !channels.is_constant() || channels == 0 ||
        channels.constant() * static_cast<std::int64_t>(size_of(node.inputs[0].element())) >= 16)
      return {};
    const auto suits = [](const PlaneAxis& axis) { return axis.dilation == 1 && axis.stride <= axis.kernel; };
    if (!suits(plane->x) || !suits(plane->y) || plane->x.kernel * plane->y.kernel == 1) return {};

    const std::int64_t taps_y = divide_up(plane->y.kernel, plane->y.stride);
    const std::int64_t taps_x = divide_up(plane->x.kernel, plane->x.stride);
    ir::Exprs inputs = rewriter.inputs(node);
    inputs[0] = to_blocks(inputs[0], *plane, plane->y.before, plane->x.before, plane->y.output + (taps_y - 1),
                          plane->x.output + (taps_x - 1));
    inputs[1] = to_blocks(inputs[1], *plane, 0, 0, taps_y, taps_x);
    ir::Attributes attributes = node.attributes;
    attributes.set_ints("strides", {1, 1}).set_dims("before", {0, 0}).set_dims("after", {0, 0});
    return emit(rewriter.graph(), ir::Op::Conv, inputs, attributes);
  });
}

}  // namespace propfan::cuda
