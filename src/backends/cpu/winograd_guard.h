// Winograd's transforms mix the pixels of a tile, and rely on their cancelling again. An outlier, such as a raster's
// no-data value, leaves its rounding error, its overflow or its NaN in results whose windows do not hold it. Any pixel
// leaves noise in a result whose window is all zeros, and a norm would magnify that.
#pragma once

#include <bitset>

#include "backends/cpu/winograd_tiles.h"

namespace propfan::cpu {

/// How many of the filters that are not all zeros have a weight at a tap. A pixel is sure to count in a result only at
/// the taps that all have. Masked windows lack some, and so do the phases of a ConvTranspose.
enum class TapUse : std::uint8_t { none, some, all };

/// For constant weights [outputs, window…, channels].
std::vector<TapUse> find_tap_uses(const Tensor& weights);

/// For one group of channels.
class WinogradGuard {
 public:
  struct Verdict {
    bool has_outlier = false;
    std::bitset<most_winograd_results> empty_windows = {};  // by the order of the tile's results
  };

  WinogradGuard(const Routines& simd, const WinogradTiles& tiles, std::span<const TapUse> uses, Index channels,
                Index outputs);

  /// A pixel for `WinogradTiles::find_pixels`.
  [[nodiscard]] const float* zeros() const { return zeros_.data(); }
  /// The piece whose pixels `judge` takes. It is null if no piece has only taps that all filters use.
  [[nodiscard]] const WinogradWindow::Piece* witness() const { return witness_; }

  /// `strongest` is the largest that `transform_input` has returned for the tile.
  [[nodiscard]] Verdict judge(const WinogradTile& tile, const float* input, float strongest,
                              const WinogradTiles::Pixels& pixels) const;
  /// Computes the tile's results window by window, from the plain weights.
  void convolve_plainly(const WinogradTile& tile, const float* input, const float* weights,
                        const Destination& to) const;
  /// Writes the results of the empty windows again, with sums of exactly 0.
  void clear_empty(const WinogradTile& tile, const Verdict& verdict, const Destination& to) const;

 private:
  [[nodiscard]] float bound_weakest_window(const WinogradTile& tile, const WinogradTiles::Pixels& pixels) const;
  [[nodiscard]] Verdict test_each_window(const WinogradTile& tile, const float* input) const;

  const Routines& simd_;
  const WinogradTiles& tiles_;
  const WinogradWindow& window_;
  std::span<const TapUse> uses_;
  const WinogradWindow::Piece* witness_;
  Index channels_;
  Index outputs_;
  std::vector<float> zeros_;
  float largest_ratio_;    // of the strongest pixel to the weakest window, as sums of squares
  bool keeps_to_windows_;  // whether no result takes anything from outside its window
};

}  // namespace propfan::cpu
