// The inner loops of convolutions that are not matrix products.
#include <algorithm>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/convolve.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Vector plus_square(Vector sum, Vector x) { return hn::MulAdd(x, x, sum); }

float energy(const float* x, Index size) {
  Vector sums[2] = {splat(0), splat(0)};
  Index at = 0;
  for (; at + 2 * lanes <= size; at += 2 * lanes) {
    PROPFAN_UNROLLED for (int i = 0; i < 2; ++i) sums[i] = plus_square(sums[i], load(x + at + i * lanes));
  }
  for (; at < size; at += lanes) sums[0] = plus_square(sums[0], load(x + at, std::min(lanes, size - at)));
  return hn::ReduceSum(floats, hn::Add(sums[0], sums[1]));
}

/// The pixels that a depthwise convolution sums at once.
constexpr Index block_pixels = 8;

using Sums = Vector[block_pixels];

/// Calls `add_row(y, weights)` for each row of the window. A wider group than 1 takes a pass for each of its channels.
/// Between those the sums move on by a lane within their groups, so that each meets every input where that lies.
template <class AddRow>
HWY_INLINE void sum_passes(const DepthwiseRow& row, Index at, Sums& sums, const AddRow& add_row) {
  PROPFAN_UNROLLED for (Vector& sum : sums) sum = splat(0);
  const Index row_floats = row.taps * depthwise_weight_stride(row.channels);
  for (Index pass = 0; pass < row.group; ++pass) {
    if (pass > 0) {
      const hn::RebindToSigned<Floats> words;
      const auto members = hn::Set(words, static_cast<std::int32_t>(row.group - 1));
      const auto next = hn::BitwiseIfThenElse(members, hn::Iota(words, 1), hn::Iota(words, 0));
      PROPFAN_UNROLLED for (Vector& sum : sums) sum = hn::TableLookupLanes(sum, hn::IndicesFromVec(floats, next));
    }
    for (Index y = 0; y < row.rows; ++y) add_row(y, row.weights + (((y * row.group) + pass) * row_floats) + at);
  }
}

HWY_INLINE void store_sums(const Sums& sums, Index pixels, Index channels, const Destination& to, Index at,
                           Index count) {
  const Vector bias = to.bias != nullptr ? load(to.bias + at, count) : splat(0);
  const Limits limits(to.activation.clamp);
  PROPFAN_UNROLLED for (Index pixel = 0; pixel < block_pixels; ++pixel, at += channels) {
    if (pixel >= pixels) break;
    Vector sum = hn::Add(sums[pixel], bias);
    if (to.residual != nullptr) sum = hn::Add(sum, load(to.residual + at, count));
    store(limits.clamp(sum), to.data + at, count);
  }
}

/// A block's pixels lie too far apart for the processor to foresee. This fetches a cache line of each that the next one
/// is the first to read or write.
HWY_INLINE void prefetch_next_block(const DepthwiseRow& row, Index stride, Index first_pixel, Index at) {
  const auto step = static_cast<std::uintptr_t>(row.channels) * sizeof(float);
  const auto prefetch = [&](const float* base, Index offset, Index pixels) PROPFAN_INLINED {
    auto address = reinterpret_cast<std::uintptr_t>(base) + (static_cast<std::uintptr_t>(offset + at) * sizeof(float));
    PROPFAN_UNROLLED for (Index pixel = 0; pixel < pixels; ++pixel, address += step) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
  };
  // After a row's last block, the addresses run on into the next row.
  const Index next = std::min(first_pixel + block_pixels, row.output_width);
  const Index last_row = row.rows - 1 + (next == row.output_width ? stride - 1 : 0);
  for (Index y = last_row + 1 - stride; y <= last_row; ++y)
    prefetch(row.input, (y * row.row_stride) + (((next * stride) + 1) * row.channels), block_pixels * stride);
  prefetch(row.to.data, next * row.channels, block_pixels);
}

/// Slides along the row, so that each input is loaded once for all the sums that it is in.
template <Index Taps, Index Stride, bool Inside>
void depthwise_block(const DepthwiseRow& given, Index first_pixel) {
  const DepthwiseRow row = given;
  const Index channels = row.channels;
  const Index first_column = (first_pixel * Stride) - row.before;
  const auto width = static_cast<std::uint64_t>(row.input_width);
  const Index pixels = Inside ? block_pixels : std::min(block_pixels, row.output_width - first_pixel);
  const Destination to = row.to.at(first_pixel * channels, 0);
  for (Index channel = 0; channel < row.count; channel += lanes) {
    const Index at = whole_vector(channel, row.count);
    if (row.is_large && channel % line_floats == 0) prefetch_next_block(row, Stride, first_pixel, at);
    Sums sums;
    sum_passes(row, at, sums, [&](Index y, const float* from) PROPFAN_INLINED {
      Vector weights[Taps];
      PROPFAN_UNROLLED for (Index tap = 0; tap < Taps; ++tap) {
        weights[tap] = load(from + (tap * depthwise_weight_stride(channels)));
      }
      Index offset = (y * row.row_stride) + (first_column * channels) + at;
      PROPFAN_UNROLLED for (Index column = 0; column < ((block_pixels - 1) * Stride) + Taps;
                            ++column, offset += channels) {
        if (!Inside && static_cast<std::uint64_t>(first_column + column) >= width) continue;
        const Vector x = load(row.input + offset);
        PROPFAN_UNROLLED for (Index pixel = 0; pixel < block_pixels; ++pixel) {
          const Index tap = column - (pixel * Stride);
          if (tap >= 0 && tap < Taps) sums[pixel] = hn::MulAdd(x, weights[tap], sums[pixel]);
        }
      }
    });
    store_sums(sums, pixels, channels, to, at, lanes);
  }
}

template <Index Taps, Index Stride>
void depthwise_sliding(const DepthwiseRow& row, Index first_pixel) {
  const Index first_column = first_pixel * Stride - row.before;
  const bool inside = first_column >= 0 && first_column + (block_pixels - 1) * Stride + Taps <= row.input_width &&
                      first_pixel + block_pixels <= row.output_width;
  inside ? depthwise_block<Taps, Stride, true>(row, first_pixel)
         : depthwise_block<Taps, Stride, false>(row, first_pixel);
}

/// For any taps, steps and channels, with a load for each product.
template <bool Inside>
void depthwise_loading(const DepthwiseRow& row, Index first_pixel) {
  const Index channels = row.channels;
  const Index stride = row.stride;
  const auto width = static_cast<std::uint64_t>(row.input_width);
  const Index pixels = Inside ? block_pixels : std::min(block_pixels, row.output_width - first_pixel);
  const Destination to = row.to.at(first_pixel * channels, 0);
  for_each_vector(row.count, [&](Index at, Index count) PROPFAN_INLINED {
    Sums sums;
    sum_passes(row, at, sums, [&](Index y, const float* weights) PROPFAN_INLINED {
      for (Index tap = 0; tap < row.taps; ++tap, weights += depthwise_weight_stride(channels)) {
        const Vector weight = load(weights, count);
        const Index column = first_pixel * stride - row.before + tap * row.dilation;
        const Index offset = y * row.row_stride + column * channels + at;
        PROPFAN_UNROLLED for (Index pixel = 0; pixel < block_pixels; ++pixel) {
          if (!Inside && static_cast<std::uint64_t>(column + pixel * stride) >= width) continue;
          sums[pixel] = hn::MulAdd(load(row.input + (offset + pixel * stride * channels), count), weight, sums[pixel]);
        }
      }
    });
    store_sums(sums, pixels, channels, to, at, count);
  });
}

void depthwise_any(const DepthwiseRow& row, Index first_pixel) {
  const Index first_column = first_pixel * row.stride - row.before;
  const Index last_column = first_column + (block_pixels - 1) * row.stride + (row.taps - 1) * row.dilation;
  const bool inside =
      first_column >= 0 && last_column < row.input_width && first_pixel + block_pixels <= row.output_width;
  inside ? depthwise_loading<true>(row, first_pixel) : depthwise_loading<false>(row, first_pixel);
}

void depthwise(const DepthwiseRow& row) {
  auto* block = depthwise_any;
  if (row.dilation == 1 && row.stride <= 2 && row.count >= lanes) {
    if (row.taps == 3) block = row.stride == 1 ? depthwise_sliding<3, 1> : depthwise_sliding<3, 2>;
    if (row.taps == 5) block = row.stride == 1 ? depthwise_sliding<5, 1> : depthwise_sliding<5, 2>;
    if (row.taps == 7 && row.stride == 1) block = depthwise_sliding<7, 1>;
  }
  for (Index pixel = 0; pixel < row.output_width; pixel += block_pixels) {
    block(row, pixel);
    if (const ActivationFunction function = row.to.activation.function) {
      function(row.to.data + pixel * row.channels, std::min(block_pixels, row.output_width - pixel), row.count,
               row.channels);
    }
  }
}

}  // namespace

void add_convolve(Routines& routines) {
  routines.energy = energy;
  routines.depthwise = depthwise;
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void propfan::cpu::add_convolve_routines(InstructionSet set, Routines& routines) {
  PROPFAN_FOR_SET(set, add_convolve)(routines);
}
#endif
