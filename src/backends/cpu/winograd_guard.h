// Winograd's transforms mix the pixels of a tile, and rely on their cancelling again. An outlier, such as a raster's
// no-data value, leaves its rounding error, its overflow or its NaN in results whose windows do not hold it.
#pragma once

#include <cmath>

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

struct WinogradTile {
  const float* const* pixels;  // (size + 2) x (size + 2) inputs, row by row
  Index channels;
  Index size;
  Index height;  // of the results that lie inside the image
  Index width;
  bool has_filler_taps;  // a window's first row and column may not count
};

/// Of the strongest pixel to the weakest window, as sums of squares. At this ratio the worst result is off by under
/// 1e-3 of the results' usual size. The sums overflow for numbers above 2e19, long before a transform does.
constexpr float largest_energy_ratio = 128 * 128;

/// A quick test that clears nearly all tiles.
inline bool is_clearly_even(const WinogradTile& tile, const TileEnergies& bounds) {
  // A 2x2 tile's results take nothing from outside their windows, so only overflow harms them.
  return !tile.has_filler_taps && std::isfinite(bounds.strongest_pixel) &&
         (tile.size == 2 || bounds.strongest_pixel <= largest_energy_ratio * bounds.weakest_window);
}

bool has_outlier(const Routines& simd, const WinogradTile& tile);

/// Computes the tile's results window by window, from weights [outputs, 3, 3, channels].
void convolve_plainly(const Routines& simd, const WinogradTile& tile, const float* weights, Index outputs,
                      const Destination& to, Index row_stride);

}  // namespace propfan::cpu
