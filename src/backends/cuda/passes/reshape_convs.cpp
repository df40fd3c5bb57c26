// Chooses among the rewrites of convolutions, and has the two that only change shapes.
#include <utility>

#include "backends/cuda/passes/convs.h"
#include "backends/cuda/tactic.h"
#include "core/types.h"
#include "ir/rewrite.h"
#include "passes/quantise/float_integer_products.h"

namespace propfan::cuda {

using namespace ir;
using std::int64_t;

namespace {

/// For a narrower result, the pass that pads an operand costs more than aligned loads gain.
constexpr int64_t least_padded_width = 128;

/// In multiply-adds for each image. A smaller Conv, as in a squeeze-excite, takes less time than another launch.
constexpr int64_t least_work = 1 << 18;
/// That holds only while plain loops are short.
constexpr int64_t most_plain_channels = 48;

bool is_pointwise(const Convolution& conv, std::size_t axis) {
  const Sliding& sliding = conv.sliding;
  return conv.taps(axis) == 1 && sliding.strides[axis] == 1 && sliding.before[axis] == 0 && sliding.after[axis] == 0;
}

Expr pad_axis(Expr x, int axis, int64_t alignment) {
  // A Transpose goes through tiles only if it comes last.
  if (x.is(Op::Transpose)) {
    const Ints& order = x->attributes.ints("permutation");
    return transpose(pad_axis(x->input(0), static_cast<int>(order[normalise_axis(axis, x.rank())]), alignment), order);
  }
  Dims after(x.shape().size());
  const int64_t size = x.dim(axis).constant();
  after[normalise_axis(axis, x.rank())] = round_up(size, alignment) - size;
  return pad(x, Dims(after.size()), after);
}

Expr pad_matmul(Expr a, Expr weights, int64_t alignment) {
  if (weights.rank() != 2 || alignment == 1) return {};
  const int64_t depth = weights.dim(0).constant();
  if (depth % alignment == 0 || depth < 4 * alignment || weights.dim(1).constant() < least_padded_width) return {};
  return emit(a.graph(), Op::MatMul, {pad_axis(a, -1, alignment), pad_axis(weights, 0, alignment)});
}

}  // namespace

Dims Convolution::result_shape() const {
  Dims shape = {x.dim(0)};
  for (std::size_t axis = 0; axis < axes(); ++axis) {
    const Dim padded = x.shape()[axis + 1] + sliding.before[axis] + sliding.after[axis];
    shape.push_back(floor_div(padded - ((taps(axis) - 1) * sliding.dilations[axis] + 1), sliding.strides[axis]) + 1);
  }
  shape.push_back(weights.dim(0));
  return shape;
}

Expr merge_axes(const Convolution& conv) {
  if (conv.axes() != 3) return {};
  // A pointwise axis joins the one before it, if that is the batch or pointwise too.
  const std::size_t axis = is_pointwise(conv, 0) ? 0 : 2;
  if (axis == 2 && !(is_pointwise(conv, 1) && is_pointwise(conv, 2))) return {};
  const auto drop = [](auto& items, std::size_t place) { items.erase(items.begin() + static_cast<int>(place)); };
  Dims image = conv.x.shape();
  Dims kernel = conv.weights.shape();
  image[axis] = image[axis] * image[axis + 1];
  drop(image, axis + 1);
  drop(kernel, axis + 1);
  Convolution plane = conv;
  plane.x = reshape(conv.x, image);
  plane.weights = reshape(conv.weights, kernel);
  drop(plane.sliding.strides, axis);
  drop(plane.sliding.dilations, axis);
  drop(plane.sliding.before, axis);
  drop(plane.sliding.after, axis);
  return reshape(build_conv(plane), conv.result_shape());
}

Expr pad_channels(const Convolution& conv) {
  if (conv.groups != 1 || conv.channels() % conv.alignment == 0) return {};
  Convolution padded = conv;
  Dims before(conv.axes() + 2);
  Dims after(conv.axes() + 2);
  after.back() = round_up(conv.channels(), conv.alignment) - conv.channels();
  // With no padding of its own along a row, the Hopper kernel reads a row of narrow taps at once.
  if (conv.channels() <= 4 * conv.alignment) {
    before[conv.axes()] = std::exchange(padded.sliding.before.back(), 0);
    after[conv.axes()] = std::exchange(padded.sliding.after.back(), 0);
  }
  padded.x = pad(conv.x, before, after);
  padded.weights = pad_axis(conv.weights, -1, conv.alignment);
  return build_conv(padded);
}

Expr build_conv(const Convolution& conv) {
  const Dims shape = conv.result_shape();
  const Dim work = product(std::span(shape).subspan(1)) * product(std::span(conv.weights.shape()).subspan(1));
  if (work.upper() < least_work && conv.channels() <= most_plain_channels)
    return ir::conv(conv.x, conv.weights, conv.sliding, conv.groups);
  for (const auto rule : {fold_upsampling, merge_axes, unroll_narrow}) {
    if (const Expr result = rule(conv)) return result;
  }
  // `block_narrow_convs` pads fewer channels, and better.
  if (const Expr padded = conv.channels() > conv.alignment ? pad_channels(conv) : Expr{}) return padded;
  return ir::conv(conv.x, conv.weights, conv.sliding, conv.groups);
}

GraphPtr reshape_convs(const Graph& graph, Precision precision) {
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op != Op::Conv && node.op != Op::ConvTranspose && node.op != Op::MatMul) return {};
    const DataType type = node.type().element;
    if (!is_float(type) || passes::has_plain_sums(node)) return {};  // these rewrites would lose that mark
    const Expr x = rewriter[node.input(0)];
    const Expr weights = rewriter[node.input(1)];
    if (!is_static(weights.shape()) || product(weights.shape()) == 0) return {};
    const bool packs = weights.is(Op::Constant) && uses_tensor_cores(node, precision);
    const int64_t alignment = packs ? 16 / static_cast<int64_t>(size_of(type)) : 1;
    if (node.op == Op::MatMul) return pad_matmul(x, weights, alignment);

    const Convolution conv{x, weights, Sliding::of(node), node.attributes.integer("groups"), alignment};
    if (x.dim(-1) != conv.groups * conv.channels()) return {};
    const Expr result = node.op == Op::Conv ? build_conv(conv) : split_phases(conv);
    return result ? reshape(result, node.type().shape) : Expr{};
  });
}

}  // namespace propfan::cuda
