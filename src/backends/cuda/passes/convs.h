// Convolutions of awkward shapes as dense products on one or two axes, which have the fastest kernels. No rewrite here
// lets an element of the input meet a zero weight that the model lacks, which would turn an infinity into NaN.
#pragma once

#include "ir/build.h"
#include "propfan/options.h"

namespace propfan::cuda {

/// Applies all of the rewrites below. Rearranged weights are left for constant folding.
ir::GraphPtr reshape_convs(const ir::Graph& graph, Precision precision);

/// A Conv or ConvTranspose that is yet to be built. Its weights have a static shape.
struct Convolution {
  ir::Expr x;
  ir::Expr weights;
  ir::Sliding sliding;
  std::int64_t groups = 1;
  /// Tensor cores read channels in multiples of this; 1 if they are not used, or the weights are not constant.
  std::int64_t alignment = 1;

  [[nodiscard]] std::size_t axes() const { return sliding.strides.size(); }
  [[nodiscard]] std::int64_t taps(std::size_t axis) const { return weights.shape()[axis + 1].constant(); }
  /// Of one group.
  [[nodiscard]] std::int64_t channels() const { return weights.dim(-1).constant(); }
  [[nodiscard]] std::int64_t filters() const { return weights.dim(0).constant() / groups; }
  /// Of a Conv.
  [[nodiscard]] Dims result_shape() const;
};

/// Builds a Conv in the best form that the rewrites have for it.
ir::Expr build_conv(const Convolution& conv);

/// From [N, first, others…, C] to [N, count, taps, others…, C]: the first `taps` elements of each of `count` windows.
ir::Expr windows(const Convolution& conv, const Dim& count, std::int64_t taps);

// Each of these returns null for a convolution that it does not suit.

/// A strided ConvTranspose as Convs that give all phases of the result side by side, and a depth-to-space.
ir::Expr split_phases(const Convolution& transposed);
/// A Conv after a nearest-neighbour upsampling as a ConvTranspose of the small image, with sums of the weights.
ir::Expr fold_upsampling(const Convolution& conv);
/// A 3-D Conv as one on fewer axes, if it is pointwise along some.
ir::Expr merge_axes(const Convolution& conv);
/// A 1-D or 3-D Conv on a few channels, with the taps of its first axis as more channels.
ir::Expr unroll_narrow(const Convolution& conv);
/// With zeros after the channels of both operands, up to the alignment.
ir::Expr pad_channels(const Convolution& conv);

}  // namespace propfan::cuda
