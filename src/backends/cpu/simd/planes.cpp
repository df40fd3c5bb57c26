// With many channels, the pixels of a window lie so far apart that they evict each other from the first cache level.
// So a few channels are copied into a dense, padded plane first, where each product takes one load that hits.
#include "backends/cpu/simd/planes.h"

#include <algorithm>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/planes.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

/// Copies `count` channels of pixels that are `stride` apart, and pads the last vector with zeros.
HWY_INLINE void copy_pixels(const float* from, Index stride, Index pixels, Index count, float* to) {
  for_each_vector(count, [&](Index at, Index taken) PROPFAN_INLINED {
    for (Index pixel = 0; pixel < pixels; ++pixel) {
      store(load(from + (pixel * stride) + at, taken), to + (pixel * plane_channels) + at);
    }
  });
}

void copy_row(const PlaneBand& band, Index row, float* to) {
  const PlaneAxis& across = band.across;
  const Index first = std::min(across.before, band.padded_width());
  const Index pixels = std::min(across.input, band.padded_width() - first);
  const auto clear = [&](Index begin, Index end) PROPFAN_INLINED {
    for (Index at = begin * plane_channels; at < end * plane_channels; at += lanes) store(splat(0), to + at);
  };
  clear(0, first);
  copy_pixels(band.input + (row * across.input * band.channels), band.channels, pixels, band.count,
              to + (first * plane_channels));
  clear(first + pixels, band.padded_width());
}

/// The rows of the tensors that are copied next. Their pixels lie too far apart for the processor to foresee.
struct Upcoming {
  const float* input;
  const float* output;
};

/// One vector of channels of a row of the result, from `rows` rows of its window.
template <Index Pixels>
void sum_row(const PlaneBand& band, const float* plane, const float* weights, Index rows, Vector bias, float* to,
             Upcoming upcoming) {
  const Index taps = band.across.taps;
  const Index tap_step = band.across.dilation * plane_channels;
  const Index row_step = band.down.dilation * band.padded_width() * plane_channels;
  for (Index first = 0; first < band.across.output * plane_channels; first += Pixels * plane_channels) {
    PROPFAN_UNROLLED for (Index pixel = 0; pixel < Pixels; ++pixel) {
      const Index x = (first / plane_channels) + pixel;
      __builtin_prefetch(upcoming.input + (std::min(x, band.across.input - 1) * band.channels), 0, 2);
      __builtin_prefetch(upcoming.output + (std::min(x, band.across.output - 1) * band.channels), 1, 2);
    }
    Vector sums[Pixels];
    PROPFAN_UNROLLED for (Vector& sum : sums) sum = bias;
    const float* weight = weights;
    for (Index row = 0; row < rows; ++row) {
      const float* from = plane + (row * row_step) + first;
      for (Index tap = 0; tap < taps; ++tap, weight += plane_channels, from += tap_step) {
        const Vector factor = load(weight);
        PROPFAN_UNROLLED for (Index pixel = 0; pixel < Pixels; ++pixel) {
          sums[pixel] = hn::MulAdd(load(from + (pixel * plane_channels)), factor, sums[pixel]);
        }
      }
    }
    PROPFAN_UNROLLED for (Index pixel = 0; pixel < Pixels; ++pixel) {
      store(sums[pixel], to + first + (pixel * plane_channels));
    }
  }
}

void finish_row(const PlaneBand& band, Index row, float* sums) {
  const Index width = band.across.output;
  const Index channels = band.channels;
  const Destination to = band.to.at(row * width * channels, 0);
  const auto for_each_pixel = [&](const auto& body) PROPFAN_INLINED {
    for_each_vector(band.count, [&](Index at, Index count) PROPFAN_INLINED {
      for (Index x = 0; x < width; ++x) body(sums + (x * plane_channels) + at, (x * channels) + at, count);
    });
  };
  if (to.residual != nullptr) {
    for_each_pixel([&](float* sum, Index place, Index count)
                       PROPFAN_INLINED { store(hn::Add(load(sum), load(to.residual + place, count)), sum); });
  }
  if (to.activation.function != nullptr) to.activation.function(sums, width, band.count, plane_channels);
  for_each_pixel([&](const float* sum, Index place, Index count)
                     PROPFAN_INLINED { store(clamped(load(sum), to.activation.clamp), to.data + place, count); });
}

}  // namespace

void convolve_plane(const PlaneBand& band, float* scratch) {
  const PlaneAxis& down = band.down;
  const Index width = band.across.output;
  const Index row_floats = band.padded_width() * plane_channels;
  float* weights = scratch;
  float* sums = weights + (down.taps * band.across.taps * plane_channels);
  float* plane = sums + row_floats;
  copy_pixels(band.weights, depthwise_weight_stride(band.channels), down.taps * band.across.taps, band.count, weights);
  const auto sum = round_up(width, 7) < round_up(width, 8) ? sum_row<7> : sum_row<most_plane_pixels>;

  const Index origin = band.first_row - down.before;
  for (Index row = 0, copied = std::max<Index>(origin, 0); row < band.rows; ++row) {
    const Index top = origin + row;
    for (; copied < std::min(top + down.reach() + 1, down.input); ++copied) {
      copy_row(band, copied, plane + ((copied - origin) * row_floats));
    }
    const Index first = std::min(divide_up(std::max<Index>(-top, 0), down.dilation), down.taps - 1);
    const Index end = top + down.reach() < 0 ? 0 : std::min(down.taps, divide_up(down.input - top, down.dilation));
    const Upcoming upcoming{
        .input = band.input + (std::min(copied, down.input - 1) * band.across.input * band.channels),
        .output = band.to.data + ((band.first_row + row) * width * band.channels)};
    for_each_vector(band.count, [&](Index at, Index count) PROPFAN_INLINED {
      sum(band, plane + ((row + (first * down.dilation)) * row_floats) + at,
          weights + (first * band.across.taps * plane_channels) + at, end - first,
          band.to.bias != nullptr ? load(band.to.bias + at, count) : splat(0), sums + at, upcoming);
    });
    finish_row(band, band.first_row + row, sums);
  }
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
propfan::cpu::PlaneFunction propfan::cpu::choose_plane_function(Index lanes) {
  return PROPFAN_FOR_LANES(lanes, convolve_plane);
}
#endif
