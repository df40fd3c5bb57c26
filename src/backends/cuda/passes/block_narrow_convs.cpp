// Rewrites a Conv on a few channels as one on blocks or columns of pixels.
#include <bit>

#include "backends/cuda/passes/convs.h"
#include "backends/cuda/passes/lowering.h"
#include "backends/cuda/tactic.h"
#include "backends/cuda/tactics/plane.h"
#include "core/types.h"
#include "ir/build.h"
#include "ir/product.h"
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
  // Zeros after each pixel keep the loads simple, unless they would be most of the block.
  const std::int64_t whole = round_up(high * wide * channels, static_cast<std::int64_t>(16 / size_of(x.element())));
  if (high * wide * padded >= 2 * whole) padded = channels;
  x = pad(x, {0, top, left, 0}, {0, rows * high - x.dim(1) - top, columns * wide - x.dim(2) - left, padded - channels});
  x = transpose(reshape(x, {x.dim(0), rows, high, columns, wide, padded}), {0, 1, 3, 2, 4, 5});
  x = reshape(x, {x.dim(0), rows, columns, high * wide * padded});
  return padded == channels ? pad(x, Dims(4), {0, 0, 0, whole - x.dim(3)}) : x;
}

/// Of a column of so many pixels of `x`, in a multiple of 16 bytes.
std::int64_t column_width(ir::Expr x, std::int64_t pixels) {
  return round_up(pixels * x.dim(-1).constant(), static_cast<std::int64_t>(16 / size_of(x.element())));
}

/// From [N, lines, taps, W, C] to [N, lines, W, a multiple of 16 bytes].
ir::Expr to_columns(ir::Expr x) {
  const std::int64_t channels = x.dim(4).constant();
  const std::int64_t width = column_width(x, x.dim(2).constant());
  // With a power of two, each lane of the kernel that stores them has a fixed tap.
  const auto whole = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(x.dim(2).constant())));
  if (whole * channels <= width) x = pad(x, Dims(5), {0, 0, whole - x.dim(2), 0, 0});
  x = reshape(transpose(x, {0, 1, 3, 4, 2}), {x.dim(0), x.dim(1), x.dim(3), x.dim(2) * channels});
  return pad(x, Dims(4), {0, 0, 0, width - x.dim(3)});
}

/// From [O, kernel, W, C] to [O, 2, kernel - stride, W, C]: two parts, a stride apart, that each have half of the
/// weights where they overlap.
ir::Expr in_two_parts(ir::Expr weights, const PlaneAxis& y) {
  const std::int64_t rows = y.kernel - y.stride;
  std::vector<double> shares(static_cast<std::size_t>(y.kernel), 1);
  std::fill(shares.begin() + y.stride, shares.begin() + rows, 0.5);
  weights = weights * constant(weights.graph(), make_tensor(weights.element(), {y.kernel, 1, 1}, shares));
  const auto part = [&](std::int64_t first) { return unsqueeze(slice_axis(weights, 1, first, rows), 1); };
  return ir::concat({part(0), part(y.stride)}, 1);
}

/// Blocks would fill up a kernel that is no multiple of its stride with zero weights, and those make NaN of an infinity
/// beside the window. So each pixel gets the column of pixels that one line of the result reads, or most of it.
ir::Expr convolve_columns(const ir::Node& node, const Plane& plane, ir::Exprs inputs) {
  const auto& [y, x] = plane;
  const Convolution conv{
      .x = pad(inputs[0], {0, y.before, x.before, 0}, {0, y.after, x.after, 0}),
      .weights = inputs[1],
      .sliding = {.strides = {y.stride, x.stride}, .dilations = {1, 1}, .before = {0, 0}, .after = {0, 0}}};
  const bool is_split = y.stride > 1 && y.kernel > 2 * y.stride && size_of(inputs[1].element()) > 1 &&
                        column_width(inputs[1], y.kernel - y.stride) < column_width(inputs[1], y.kernel);
  inputs[0] =
      to_columns(is_split ? windows(conv, y.output + 1, y.kernel - y.stride) : windows(conv, y.output, y.kernel));
  inputs[1] = to_columns(is_split ? in_two_parts(inputs[1], y) : unsqueeze(inputs[1], 1));
  ir::Attributes attributes = node.attributes;
  attributes.set_ints("strides", {1, x.stride}).set_dims("before", {0, 0}).set_dims("after", {0, 0});
  return make_product(ir::Op::Conv, inputs[0], inputs[1], attributes, terms_of(node).on(inputs));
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
    // One filter on one channel is a depthwise Conv.
    if (channels == 1 && node.result().dim(-1) == 1 && !is_8_bit_product(node)) return {};
    const auto suits = [](const PlaneAxis& axis) { return axis.dilation == 1 && axis.stride <= axis.kernel; };
    if (!suits(plane->x) || !suits(plane->y) || plane->x.kernel * plane->y.kernel == 1) return {};

    const std::int64_t taps_y = divide_up(plane->y.kernel, plane->y.stride);
    const std::int64_t taps_x = divide_up(plane->x.kernel, plane->x.stride);
    ir::Exprs inputs = rewriter.inputs(node);
    const bool has_zero_taps =
        taps_y * plane->y.stride != plane->y.kernel || taps_x * plane->x.stride != plane->x.kernel;
    // TMA takes about as long for a short row as for a full one, and a window of columns is one row.
    const bool has_short_rows = plane->y.stride == 1 && plane->y.kernel > 1;
    if ((has_zero_taps || has_short_rows) && is_float(inputs[0].element()))
      return convolve_columns(node, *plane, std::move(inputs));
    inputs[0] = to_blocks(inputs[0], *plane, plane->y.before, plane->x.before, plane->y.output + (taps_y - 1),
                          plane->x.output + (taps_x - 1));
    inputs[1] = to_blocks(inputs[1], *plane, 0, 0, taps_y, taps_x);
    ir::Attributes attributes = node.attributes;
    attributes.set_ints("strides", {1, 1}).set_dims("before", {0, 0}).set_dims("after", {0, 0});
    return make_product(ir::Op::Conv, inputs[0], inputs[1], attributes, terms_of(node).on(inputs));
  });
}

}  // namespace propfan::cuda
