// Winograd's transforms of a tile of pixels, of its weights and of its products.
#pragma once

#include "backends/cpu/simd/routines.h"

namespace propfan::cpu {

/// F(size, taps) along one axis or two: `size` results of a window of `taps`, from `size + taps - 1` products.
struct WinogradMethod {
  int axes;
  int size;
  int taps;

  [[nodiscard]] constexpr int points() const { return size + taps - 1; }
  /// The pixels of a tile, and its products for each pair of channels.
  [[nodiscard]] constexpr int places() const { return axes == 2 ? points() * points() : points(); }
  bool operator==(const WinogradMethod&) const = default;
};

/// With more points than these, float32 would round too much.
constexpr std::array<WinogradMethod, 6> winograd_methods = {{
    {.axes = 2, .size = 2, .taps = 3},
    {.axes = 2, .size = 4, .taps = 3},
    {.axes = 1, .size = 4, .taps = 5},
    {.axes = 1, .size = 5, .taps = 4},
    {.axes = 1, .size = 6, .taps = 3},
    {.axes = 1, .size = 7, .taps = 2},
}};
constexpr Index most_winograd_places = 36;
constexpr Index most_winograd_results = 16;

/// The results of a tile that lie inside the image. A tile along one axis has one row.
struct TileResults {
  Index rows;
  Index columns;
  Index row_stride;
  Index column_stride;
};

/// They need at least a vector of channels. The places of a tile are `stride` apart.
struct WinogradRoutines {
  /// `pixels` has the tile's inputs, row by row. Returns an estimate from above of the strongest one's sum of squares.
  float (*transform_input)(const float* const* pixels, Index channels, float* to, Index stride);
  void (*transform_output)(const float* from, Index stride, Index channels, const Destination& to,
                           const TileResults& results);
  /// Each tap has `count` weights, in whole vectors.
  void (*transform_weights)(const float* const* taps, Index count, float* to, Index stride);
};

WinogradRoutines choose_winograd_routines(Index lanes, const WinogradMethod& method);

}  // namespace propfan::cpu
