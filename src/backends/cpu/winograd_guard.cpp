// A quick test that clears nearly all tiles, the exact one, and the way round an outlier.
#include "backends/cpu/winograd_guard.h"

#include <cmath>

namespace propfan::cpu {
namespace {

using Piece = WinogradWindow::Piece;

/// Of the strongest pixel to the weakest window, as sums of squares. At this ratio the worst result is off by under
/// 1e-3 of the results' usual size. The sums overflow for numbers above 2e19, long before a transform does.
constexpr float largest_energy_ratio = 128 * 128;

const Piece& middle_piece(const WinogradWindow& window) {
  return *std::ranges::min_element(window.pieces, {}, [&](const Piece& piece) {
    const TileIndex last = window.tap_of(piece, {piece.taps[0] - 1, piece.taps[1] - 1, piece.taps[2] - 1});
    Index distance = 0;
    for (std::size_t i = 0; i < tile_rank; ++i)
      distance += std::abs(piece.first[i] + last[i] + 1 - window.axes[i].taps);
    return distance;
  });
}

bool has_only_real_taps(const WinogradWindow& window) {
  return std::ssize(window.pieces) * window.method.taps * window.method.taps == window.taps() &&
         std::ranges::count(window.axes, 0, &WinogradWindow::Axis::first_real_tap) == tile_rank;
}

/// Calls `visit(result, tap, place)` for each of a tile's results, by their order, and each of the piece's taps.
template <class Visit>
void for_each_product(const WinogradWindow& window, const WinogradTile& tile, const Piece& piece, const Visit& visit) {
  for_each_index(piece.taps, [&](const TileIndex& tap) {
    const TileIndex whole = window.tap_of(piece, tap);
    Index number = 0;
    for_each_index(tile.results, [&](const TileIndex& result) {
      visit(number++, whole, window.place_of(tap) + window.place_of(result));
    });
  });
}

Index result_count(const WinogradTile& tile) { return tile.results[0] * tile.results[1] * tile.results[2]; }

}  // namespace

WinogradGuard::WinogradGuard(const Routines& simd, const WinogradTiles& tiles, Index channels, Index outputs)
    : simd_(simd),
      tiles_(tiles),
      window_(tiles.window()),
      witness_(middle_piece(window_)),
      channels_(channels),
      outputs_(outputs),
      zeros_(channels),
      keeps_to_windows_(window_.method.size == 2 && has_only_real_taps(window_)) {}

bool WinogradGuard::has_outlier(const WinogradTile& tile, const float* input, float strongest,
                                const WinogradTiles::Pixels& pixels) const {
  const bool is_even = std::isfinite(strongest) &&
                       (keeps_to_windows_ || strongest <= largest_energy_ratio * bound_weakest_window(tile, pixels));
  return !is_even && test_each_window(tile, input);
}

/// From a few pixels, of which each window holds one.
float WinogradGuard::bound_weakest_window(const WinogradTile& tile, const WinogradTiles::Pixels& pixels) const {
  std::array<std::array<Index, 8>, tile_rank> points;
  TileIndex counts = {};
  for (std::size_t i = 0; i < tile_rank; ++i) {
    const Index fillers = witness_.first[i] == 0 ? window_.axes[i].first_real_tap : 0;
    const Index taps = witness_.taps[i] - fillers;
    if (taps == 0) return 0;
    for (Index result = 0; result < tile.results[i]; result += taps)
      points[i][counts[i]++] = fillers + std::min(result + taps, tile.results[i]) - 1;
  }
  float weakest = HUGE_VALF;
  for_each_index(counts, [&](const TileIndex& at) {
    const Index place = window_.place_of({points[0][at[0]], points[1][at[1]], points[2][at[2]]});
    weakest = std::min(weakest, simd_.energy(pixels[place], channels_));
  });
  return weakest;
}

bool WinogradGuard::test_each_window(const WinogradTile& tile, const float* input) const {
  std::array<float, most_winograd_results> windows = {};
  float strongest = 0;
  for (const Piece& piece : window_.pieces) {
    WinogradTiles::Pixels pixels;
    tiles_.find_pixels(tile, piece, input, zeros(), pixels);
    std::array<float, most_winograd_places> energies;
    for (int place = 0; place < window_.method.places(); ++place) {
      energies[place] = pixels[place] == zeros() ? 0 : simd_.energy(pixels[place], channels_);
      if (!std::isfinite(energies[place])) return true;
      strongest = std::max(strongest, energies[place]);
    }
    for_each_product(window_, tile, piece, [&](Index result, const TileIndex& tap, Index place) {
      if (std::ranges::equal(tap, window_.axes, std::greater_equal(), {}, &WinogradWindow::Axis::first_real_tap))
        windows[result] += energies[place];
    });
  }
  // Zeros have no scale. They count as ones, so that a sparse image of ordinary numbers stays fast.
  return std::ranges::any_of(std::span(windows).first(result_count(tile)), [&](float window) {
    return strongest > largest_energy_ratio * (window > 0 ? window : static_cast<float>(channels_));
  });
}

void WinogradGuard::convolve_plainly(const WinogradTile& tile, const float* input, const float* weights,
                                     const Destination& to) const {
  const Index depth = window_.taps() * channels_;
  std::vector<float> windows(result_count(tile) * depth);
  for (const Piece& piece : window_.pieces) {
    WinogradTiles::Pixels pixels;
    tiles_.find_pixels(tile, piece, input, zeros(), pixels);
    for_each_product(window_, tile, piece, [&](Index result, const TileIndex& tap, Index place) {
      std::copy_n(pixels[place], channels_, &windows[(result * depth) + (window_.flat_tap(tap) * channels_)]);
    });
  }
  std::array<const float*, most_winograd_results> rows;
  for (Index result = 0; result < result_count(tile); ++result) rows[result] = &windows[result * depth];
  const TileResults results = tiles_.results_of(tile);
  const Run run{.offset = 0, .length = depth};
  std::vector<float> panel(depth * simd_.panel_width);
  for (Index column = 0; column < outputs_; column += simd_.panel_width) {
    const Index columns = std::min(simd_.panel_width, outputs_ - column);
    simd_.pack_panel(weights + (column * depth), 1, depth, depth, columns, panel.data());
    for (Index row = 0; row < results.rows; ++row) {
      simd_.multiply({.rows = std::span(rows).subspan(row * results.columns, results.columns),
                      .runs = std::span(&run, 1),
                      .panel = panel.data(),
                      .columns = columns,
                      .to = to.at(row * results.row_stride, column),
                      .stride = results.column_stride});
    }
  }
}

}  // namespace propfan::cpu
