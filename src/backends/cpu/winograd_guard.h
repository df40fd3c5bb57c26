// Winograd's transforms mix the pixels of a tile, and rely on their cancelling again. An outlier, such as a raster's
// no-data value, leaves its rounding error, its overflow or its NaN in results whose windows do not hold it.
#pragma once

#include "backends/cpu/winograd_tiles.h"

namespace propfan::cpu {

/// For one group of channels.
class WinogradGuard {
 public:
  WinogradGuard(const Routines& simd, const WinogradTiles& tiles, Index channels, Index outputs);

  /// A pixel for `WinogradTiles::find_pixels`.
  [[nodiscard]] const float* zeros() const { return zeros_.data(); }
  /// The piece in the middle of the window, which is the least likely to lie in the padding.
  [[nodiscard]] const WinogradWindow::Piece& witness() const { return witness_; }

  /// `strongest` is the largest that `transform_input` has returned for the tile, and `pixels` are the witness's.
  [[nodiscard]] bool has_outlier(const WinogradTile& tile, const float* input, float strongest,
                                 const WinogradTiles::Pixels& pixels) const;
  /// Computes the tile's results window by window, from weights [outputs, window…, channels].
  void convolve_plainly(const WinogradTile& tile, const float* input, const float* weights,
                        const Destination& to) const;

 private:
  [[nodiscard]] float bound_weakest_window(const WinogradTile& tile, const WinogradTiles::Pixels& pixels) const;
  [[nodiscard]] bool test_each_window(const WinogradTile& tile, const float* input) const;

  const Routines& simd_;
  const WinogradTiles& tiles_;
  const WinogradWindow& window_;
  const WinogradWindow::Piece& witness_;
  Index channels_;
  Index outputs_;
  std::vector<float> zeros_;
  bool keeps_to_windows_;  // whether no result takes anything from outside its window
};

}  // namespace propfan::cpu
