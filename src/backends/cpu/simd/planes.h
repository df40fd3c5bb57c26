// The inner loops of a depthwise convolution with a large window.
#pragma once

#include "backends/cpu/simd/routines.h"

namespace propfan::cpu {

/// The channels that a plane has: a cache line of them.
constexpr Index plane_channels = 16;
/// A plane's rows have room for whole blocks of pixels, of at most this many.
constexpr Index most_plane_pixels = 8;

/// One spatial axis of a convolution with a stride of 1.
struct PlaneAxis {
  Index input = 0;
  Index output = 0;
  Index taps = 0;
  Index dilation = 1;
  Index before = 0;

  [[nodiscard]] Index reach() const { return (taps - 1) * dilation; }
};

/// Some rows of the result for some channels of one image. All pointers are to the first of those channels.
struct PlaneBand {
  PlaneAxis down;
  PlaneAxis across;
  Index channels = 0;  // between pixels
  Index count = 0;     // to compute; at most `plane_channels`
  Index first_row = 0;
  Index rows = 0;
  const float* input = nullptr;
  const float* weights = nullptr;
  Destination to = {};

  [[nodiscard]] Index padded_width() const { return across.output + most_plane_pixels + across.reach(); }
  /// For the weights, a row of sums and the rows of the input.
  [[nodiscard]] Index scratch_floats() const {
    return ((down.taps * across.taps) + ((1 + rows + down.reach()) * padded_width())) * plane_channels;
  }
};

using PlaneFunction = void (*)(const PlaneBand& band, float* scratch);
/// For the instruction set whose vectors have so many floats.
PlaneFunction choose_plane_function(Index lanes);

}  // namespace propfan::cpu
