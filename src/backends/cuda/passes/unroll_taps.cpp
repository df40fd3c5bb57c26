// Stores the elements under some taps of a kernel side by side (a partial im2col), to give a product more depth.
#include <algorithm>

#include "backends/cuda/passes/convs.h"

namespace propfan::cuda {

using namespace ir;
using std::int64_t;

Expr windows(const Convolution& conv, const Dim& count, int64_t taps) {
  Graph& graph = conv.x.graph();
  const Sliding& sliding = conv.sliding;
  Dims before(conv.axes() + 2);
  Dims after(conv.axes() + 2);
  before[1] = sliding.before[0];
  after[1] = sliding.after[0];
  const Expr starts = iota_along(graph, count, 0, 2) * static_cast<double>(sliding.strides[0]);
  const Expr places = starts + iota(graph, taps) * static_cast<double>(sliding.dilations[0]);
  // With their steps, a kernel computes the places and need not read them.
  const Attributes attributes =
      Attributes().set_int("axis", 1).set_ints("windows", {sliding.strides[0], sliding.dilations[0]});
  return emit(graph, Op::Gather, {pad(conv.x, before, after), places}, attributes);
}

Expr unroll_narrow(const Convolution& conv) {
  if (conv.groups != 1 || conv.channels() >= conv.alignment || (conv.axes() != 1 && conv.axes() != 3)) return {};
  const int64_t channels = conv.taps(0) * conv.channels();
  if (channels > std::max(2 * conv.filters(), 4 * conv.alignment)) return {};
  const Dims shape = conv.result_shape();
  const auto taps_last = [&](Expr x, int64_t axis, Dims merged) {
    merged.insert(merged.end(), x.shape().begin() + axis + 1, x.shape().end());
    merged.back() = channels;
    return reshape(move_axis(x, axis, -2), merged);
  };
  const Expr x = windows(conv, shape[1], conv.taps(0));
  Convolution rest = conv;
  if (conv.axes() == 1) {
    rest.x = taps_last(x, 2, {shape[0], shape[1]});
    rest.weights = taps_last(conv.weights, 1, {shape.back(), 1});
    rest.sliding = {{1}, {1}, {0}, {0}};
  } else {
    rest.x = taps_last(x, 2, {shape[0] * shape[1]});
    rest.weights = taps_last(conv.weights, 1, {shape.back()});
    const auto others = [](const auto& all) { return std::vector(all.begin() + 1, all.end()); };
    const Sliding& all = conv.sliding;
    rest.sliding = {others(all.strides), others(all.dilations), others(all.before), others(all.after)};
  }
  // Patches and columns are left for `block_narrow_convs`, which needs fewer zeros for them.
  const bool has_patches = rest.axes() == 2 && rest.sliding.strides == Ints{rest.taps(0), rest.taps(1)};
  const bool has_columns =
      rest.sliding.strides == Ints{1, 1} && rest.sliding.dilations == Ints{1, 1} && rest.taps(0) > 1;
  if (const Expr padded = (has_patches || has_columns) && channels < conv.alignment ? Expr{} : pad_channels(rest)) {
    return reshape(padded, shape);
  }
  return reshape(build_conv(rest), shape);
}

}  // namespace propfan::cuda
