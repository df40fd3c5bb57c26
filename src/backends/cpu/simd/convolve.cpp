// The inner loops of convolutions that are not plain matrix products: Winograd's transforms, and depthwise rows.
#include <algorithm>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/convolve.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

/// Where the vector for channels from `channel` on starts: the last overlaps the one before, and computes it again.
HWY_INLINE Index whole_vector(Index channel, Index channels) { return std::min(channel, channels - lanes); }

HWY_INLINE Vector times_plus(float factor, Vector x, Vector y) { return hn::MulAdd(splat(factor), x, y); }
HWY_INLINE Vector plus_square(Vector sum, Vector x) { return hn::MulAdd(x, x, sum); }

/// The one-dimensional transforms that give `Size` results of a window of 3 from `Size + 2` products.
template <int Size>
struct Winograd;

/// Interpolates at 0, 1, -1 and infinity.
template <>
struct Winograd<2> {
  static HWY_INLINE void input(const Vector* x, Vector* y) {
    y[0] = hn::Sub(x[2], x[0]);
    y[1] = hn::Add(x[2], x[1]);
    y[2] = hn::Sub(x[2], x[1]);
    y[3] = hn::Sub(x[3], x[1]);
  }
  static HWY_INLINE void weights(const Vector* w, Vector* y) {
    const Vector even = hn::Add(w[0], w[2]);
    y[0] = hn::Neg(w[0]);
    y[1] = hn::Mul(hn::Add(even, w[1]), splat(0.5F));
    y[2] = hn::Mul(hn::Sub(even, w[1]), splat(0.5F));
    y[3] = w[2];
  }
  static HWY_INLINE void output(const Vector* x, Vector* y) {
    y[0] = hn::Add(x[0], hn::Add(x[1], x[2]));
    y[1] = hn::Add(x[3], hn::Sub(x[1], x[2]));
  }
};

/// Interpolates at 0, a, -a, b, -b and infinity. Points on both sides of 1 round less than 1 and 2 do.
template <>
struct Winograd<4> {
  static constexpr float a = 0.625F;
  static constexpr float b = 1.5F;

  /// y[0] and y[1] are even + point * odd and even - point * odd.
  static HWY_INLINE void both_signs(float point, Vector even, Vector odd, Vector* y) {
    y[0] = times_plus(point, odd, even);
    y[1] = hn::NegMulAdd(splat(point), odd, even);
  }
  static HWY_INLINE void input(const Vector* x, Vector* y) {
    y[0] = times_plus(a * a * b * b, x[0], times_plus(-a * a - b * b, x[2], x[4]));
    both_signs(a, times_plus(-b * b, x[2], x[4]), times_plus(-b * b, x[1], x[3]), y + 1);
    both_signs(b, times_plus(-a * a, x[2], x[4]), times_plus(-a * a, x[1], x[3]), y + 3);
    y[5] = times_plus(a * a * b * b, x[1], times_plus(-a * a - b * b, x[3], x[5]));
  }
  static HWY_INLINE void weights(const Vector* w, Vector* y) {
    y[0] = hn::Div(w[0], splat(a * a * b * b));
    both_signs(a, times_plus(a * a, w[2], w[0]), w[1], y + 1);
    both_signs(b, times_plus(b * b, w[2], w[0]), w[1], y + 3);
    PROPFAN_UNROLLED for (int i = 1; i < 5; ++i) {
      y[i] = hn::Div(y[i], splat(2 * (i < 3 ? a * a : -b * b) * (a * a - b * b)));
    }
    y[5] = w[2];
  }
  static HWY_INLINE void output(const Vector* x, Vector* y) {
    const Vector even_a = hn::Add(x[1], x[2]);
    const Vector odd_a = hn::Sub(x[1], x[2]);
    const Vector even_b = hn::Add(x[3], x[4]);
    const Vector odd_b = hn::Sub(x[3], x[4]);
    y[0] = hn::Add(x[0], hn::Add(even_a, even_b));
    y[1] = times_plus(a, odd_a, hn::Mul(splat(b), odd_b));
    y[2] = times_plus(a * a, even_a, hn::Mul(splat(b * b), even_b));
    y[3] = times_plus(a * a * a, odd_a, times_plus(b * b * b, odd_b, x[5]));
  }
};

/// Applies a transform from `In` to `Out` numbers along both axes; `read` and `write` take a row and a column.
template <int In, int Out, void (*Transform)(const Vector*, Vector*), class Read, class Write>
HWY_INLINE void transform_square(const Read& read, const Write& write) {
  Vector half[In][Out];
  Vector line[In];
  PROPFAN_UNROLLED for (int row = 0; row < In; ++row) {
    PROPFAN_UNROLLED for (int column = 0; column < In; ++column) line[column] = read(row, column);
    Transform(line, half[row]);
  }
  PROPFAN_UNROLLED for (int column = 0; column < Out; ++column) {
    Vector result[Out];
    PROPFAN_UNROLLED for (int row = 0; row < In; ++row) line[row] = half[row][column];
    Transform(line, result);
    PROPFAN_UNROLLED for (int row = 0; row < Out; ++row) write(row, column, result[row]);
  }
}

/// Each pixel has a part in one of the four corner places, of which a 4x4 tile's get over half of its energy. In a 2x2
/// tile equal pixels cancel there, so the places of sums count too.
template <int Size>
constexpr bool is_watched(int place) {
  return place == 0 || place == Size + 1 || (Size == 2 && place == 1);
}

template <int Size>
TileEnergies transform_input(const float* const* pixels, Index channels, float* to, Index stride) {
  constexpr int side = Size + 2;
  Vector watched = splat(0);
  for (Index channel = 0; channel < channels; channel += lanes) {
    const Index at = whole_vector(channel, channels);
    transform_square<side, side, Winograd<Size>::input>([&](int row, int column)
                                                            HWY_ATTR { return load(pixels[row * side + column] + at); },
                                                        [&](int row, int column, Vector x) PROPFAN_INLINED {
                                                          store(x, to + (row * side + column) * stride + at);
                                                          if (is_watched<Size>(row) && is_watched<Size>(column))
                                                            watched = plus_square(watched, x);
                                                        });
  }
  TileEnergies energies{.strongest_pixel = 2 * hn::ReduceSum(floats, watched)};
  if constexpr (Size == 4) {
    // Each window holds one of the four middle pixels.
    Vector middles[4] = {splat(0), splat(0), splat(0), splat(0)};
    for (Index at = 0; at + lanes <= channels; at += lanes) {
      PROPFAN_UNROLLED for (int i = 0; i < 4; ++i) {
        middles[i] = plus_square(middles[i], load(pixels[(2 + i / 2) * side + 2 + i % 2] + at));
      }
    }
    energies.weakest_window = std::min(std::min(hn::ReduceSum(floats, middles[0]), hn::ReduceSum(floats, middles[1])),
                                       std::min(hn::ReduceSum(floats, middles[2]), hn::ReduceSum(floats, middles[3])));
  }
  return energies;
}

template <int Size>
void transform_weights(const float* from, Index count, float* to, Index stride) {
  constexpr int side = Size + 2;
  for (Index at = 0; at < count; at += lanes) {
    transform_square<3, side, Winograd<Size>::weights>(
        [&](int row, int column) HWY_ATTR { return load(from + (row * 3 + column) * count + at); },
        [&](int row, int column, Vector x) HWY_ATTR { store(x, to + (row * side + column) * stride + at); });
  }
}

template <int Size>
void transform_output(const float* from, Index stride, Index channels, const Destination& destination, Index height,
                      Index width, Index row_stride, Index pixel_stride) {
  constexpr int side = Size + 2;
  const Destination to = destination;
  for (Index channel = 0; channel < channels; channel += lanes) {
    const Index at = whole_vector(channel, channels);
    const Vector bias = to.bias != nullptr ? load(to.bias + at) : splat(0);
    Vector tile[Size][Size];
    transform_square<side, Size, Winograd<Size>::output>(
        [&](int row, int column) HWY_ATTR { return load(from + (row * side + column) * stride + at); },
        [&](int row, int column, Vector x) HWY_ATTR { tile[row][column] = hn::Add(x, bias); });
    for (Index row = 0; row < height; ++row) {
      for (Index column = 0; column < width; ++column) {
        const Index offset = row * row_stride + column * pixel_stride + at;
        Vector x = tile[row][column];
        if (to.residual != nullptr) x = hn::Add(x, load(to.residual + offset));
        store(clamped(x, to.activation.clamp), to.data + offset);
      }
    }
  }
  if (to.activation.function == nullptr) return;
  for (Index row = 0; row < height; ++row) {
    to.activation.function(to.data + row * row_stride, width, channels, pixel_stride);
  }
}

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

/// Slides along the row, so that each input is loaded once for all the sums that it is in.
template <Index Taps, Index Stride, bool Inside>
void depthwise_block(const DepthwiseRow& row, Index first_pixel) {
  const Index channels = row.channels;
  const Index first_column = first_pixel * Stride - row.before;
  const auto width = static_cast<std::uint64_t>(row.input_width);
  const Index pixels = Inside ? block_pixels : std::min(block_pixels, row.output_width - first_pixel);
  const Destination to = row.to.at(first_pixel * channels, 0);
  for (Index channel = 0; channel < row.count; channel += lanes) {
    const Index at = whole_vector(channel, row.count);
    Vector sums[block_pixels];
    const Vector bias = to.bias != nullptr ? load(to.bias + at) : splat(0);
    PROPFAN_UNROLLED for (Vector& sum : sums) sum = bias;
    const float* next_weights = row.weights + at;
    for (Index y = 0; y < row.rows; ++y) {
      Vector weights[Taps];
      PROPFAN_UNROLLED for (Index tap = 0; tap < Taps; ++tap, next_weights += channels) weights[tap] =
          load(next_weights);
      Index offset = y * row.row_stride + first_column * channels + at;
      PROPFAN_UNROLLED for (Index column = 0; column < (block_pixels - 1) * Stride + Taps;
                            ++column, offset += channels) {
        if (!Inside && static_cast<std::uint64_t>(first_column + column) >= width) continue;
        const Vector x = load(row.input + offset);
        PROPFAN_UNROLLED for (Index pixel = 0; pixel < block_pixels; ++pixel) {
          const Index tap = column - pixel * Stride;
          if (tap >= 0 && tap < Taps) sums[pixel] = hn::MulAdd(x, weights[tap], sums[pixel]);
        }
      }
    }
    PROPFAN_UNROLLED for (Index pixel = 0; pixel < block_pixels; ++pixel) {
      if (pixel >= pixels) break;
      Vector sum = sums[pixel];
      if (to.residual != nullptr) sum = hn::Add(sum, load(to.residual + pixel * channels + at));
      store(clamped(sum, to.activation.clamp), to.data + pixel * channels + at);
    }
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
    Vector sums[block_pixels];
    const Vector bias = to.bias != nullptr ? load(to.bias + at, count) : splat(0);
    PROPFAN_UNROLLED for (Vector& sum : sums) sum = bias;
    const float* weights = row.weights + at;
    for (Index y = 0; y < row.rows; ++y) {
      for (Index tap = 0; tap < row.taps; ++tap, weights += channels) {
        const Vector weight = load(weights, count);
        const Index column = first_pixel * stride - row.before + tap * row.dilation;
        const Index offset = y * row.row_stride + column * channels + at;
        PROPFAN_UNROLLED for (Index pixel = 0; pixel < block_pixels; ++pixel) {
          if (!Inside && static_cast<std::uint64_t>(column + pixel * stride) >= width) continue;
          sums[pixel] = hn::MulAdd(load(row.input + (offset + pixel * stride * channels), count), weight, sums[pixel]);
        }
      }
    }
    PROPFAN_UNROLLED for (Index pixel = 0; pixel < block_pixels; ++pixel) {
      if (pixel >= pixels) break;
      Vector sum = sums[pixel];
      if (to.residual != nullptr) sum = hn::Add(sum, load(to.residual + pixel * channels + at, count));
      store(clamped(sum, to.activation.clamp), to.data + pixel * channels + at, count);
    }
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
  routines.winograd[0] = {transform_input<2>, transform_output<2>, transform_weights<2>};
  routines.winograd[1] = {transform_input<4>, transform_output<4>, transform_weights<4>};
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
