// A quick test that clears nearly all tiles, the exact one, and the way round an outlier.
#include "backends/cpu/winograd_guard.h"

#include <cmath>

namespace propfan::cpu {
namespace {

using Piece = WinogradWindow::Piece;

/// At these ratios the worst result is off by under 1e-3 of the results' usual size. Sound has more of such steps in
/// loudness than images do, so it gets the tighter one. The sums overflow for numbers above 2e19, long before a
/// transform does.
constexpr float largest_square_ratio = 128 * 128;
constexpr float largest_line_ratio = 32 * 32;

/// Of the pieces whose taps all count, the nearest to the middle, which is the least likely to lie in the padding.
const Piece* choose_witness(const WinogradWindow& window, std::span<const TapUse> uses) {
  const Piece* best = nullptr;
  Index least = 0;
  for (const Piece& piece : window.pieces) {
    bool counts = true;
    for_each_index(piece.taps, [&](const TileIndex& tap) {
      counts = counts && uses[window.flat_tap(window.tap_of(piece, tap))] == TapUse::all;
    });
    const TileIndex last = window.tap_of(piece, {piece.taps[0] - 1, piece.taps[1] - 1, piece.taps[2] - 1});
    Index distance = 0;
    for (std::size_t i = 0; i < tile_rank; ++i)
      distance += std::abs(piece.first[i] + last[i] + 1 - window.axes[i].taps);
    if (counts && (best == nullptr || distance < least)) {
      best = &piece;
      least = distance;
    }
  }
  return best;
}

bool are_zeros(const float* x, Index count) {
  return std::all_of(x, x + count, [](float number) { return number == 0; });
}

/// Calls `visit(result, tap, place)` for each of a tile's results, by their order, and each of the piece's taps.
template <class Visit>
void for_each_product(const WinogradWindow& window, const WinogradTile& tile, const Piece& piece, const Visit& visit) {
  for_each_index(piece.taps, [&](const TileIndex& tap) {
    const Index whole = window.flat_tap(window.tap_of(piece, tap));
    Index number = 0;
    for_each_index(tile.results, [&](const TileIndex& result) {
      visit(number++, whole, window.place_of(tap) + window.place_of(result));
    });
  });
}

Index result_count(const WinogradTile& tile) { return tile.results[0] * tile.results[1] * tile.results[2]; }

}  // namespace

std::vector<TapUse> find_tap_uses(const Tensor& weights) {
  const Index channels = weights.shape().back();
  const Index taps = weights.size() / weights.shape().front() / channels;
  std::vector<Index> users(taps);
  Index filters = 0;
  const auto* filter = weights.data<const float>();
  for (const float* end = filter + weights.size(); filter != end; filter += taps * channels) {
    if (are_zeros(filter, taps * channels)) continue;
    ++filters;
    for (Index tap = 0; tap < taps; ++tap) users[tap] += are_zeros(filter + (tap * channels), channels) ? 0 : 1;
  }
  std::vector<TapUse> uses(taps);
  std::ranges::transform(users, uses.begin(), [&](Index count) {
    return count == 0 ? TapUse::none : count < filters ? TapUse::some : TapUse::all;
  });
  return uses;
}

WinogradGuard::WinogradGuard(const Routines& simd, const WinogradTiles& tiles, std::span<const TapUse> uses,
                             Index channels, Index outputs)
    : simd_(simd),
      tiles_(tiles),
      window_(tiles.window()),
      uses_(uses),
      witness_(choose_witness(window_, uses)),
      channels_(channels),
      outputs_(outputs),
      zeros_(channels),
      largest_ratio_(window_.method.axes == 2 ? largest_square_ratio : largest_line_ratio),
      keeps_to_windows_(window_.method.size == 2 &&
                        std::ranges::count(uses, TapUse::all) ==
                            std::ssize(window_.pieces) * window_.method.taps * window_.method.taps) {}

WinogradGuard::Verdict WinogradGuard::judge(const WinogradTile& tile, const float* input, float strongest,
                                            const WinogradTiles::Pixels& pixels) const {
  const bool is_even =
      std::isfinite(strongest) &&
      (keeps_to_windows_ || (witness_ != nullptr && strongest <= largest_ratio_ * bound_weakest_window(tile, pixels)));
  return is_even ? Verdict{} : test_each_window(tile, input);
}

/// From a few pixels, of which each window holds one.
float WinogradGuard::bound_weakest_window(const WinogradTile& tile, const WinogradTiles::Pixels& pixels) const {
  std::array<std::array<Index, 8>, tile_rank> points;
  TileIndex counts = {};
  for (std::size_t i = 0; i < tile_rank; ++i) {
    const Index taps = witness_->taps[i];
    for (Index result = 0; result < tile.results[i]; result += taps)
      points[i][counts[i]++] = std::min(result + taps, tile.results[i]) - 1;
  }
  float weakest = HUGE_VALF;
  for_each_index(counts, [&](const TileIndex& at) {
    const Index place = window_.place_of({points[0][at[0]], points[1][at[1]], points[2][at[2]]});
    weakest = std::min(weakest, simd_.energy(pixels[place], channels_));
  });
  return weakest;
}

WinogradGuard::Verdict WinogradGuard::test_each_window(const WinogradTile& tile, const float* input) const {
  std::array<float, most_winograd_results> windows = {};  // the energy that counts for every filter
  std::array<TapUse, most_winograd_results> met = {};     // the most used tap that meets anything but zeros
  float strongest = 0;
  for (const Piece& piece : window_.pieces) {
    WinogradTiles::Pixels pixels;
    tiles_.find_pixels(tile, piece, input, zeros(), pixels);
    std::array<float, most_winograd_places> energies;
    std::array<bool, most_winograd_places> is_zero;
    for (int place = 0; place < window_.method.places(); ++place) {
      energies[place] = pixels[place] == zeros() ? 0 : simd_.energy(pixels[place], channels_);
      if (!std::isfinite(energies[place])) return {.has_outlier = true};
      is_zero[place] = pixels[place] == zeros() || (energies[place] == 0 && are_zeros(pixels[place], channels_));
      strongest = std::max(strongest, energies[place]);
    }
    for_each_product(window_, tile, piece, [&](Index result, Index tap, Index place) {
      if (uses_[tap] == TapUse::all) windows[result] += energies[place];
      if (!is_zero[place]) met[result] = std::max(met[result], uses_[tap]);
    });
  }
  Verdict verdict;
  for (Index result = 0; result < result_count(tile); ++result) {
    // At the border of a ConvTranspose only some filters meet the image. For the others, zeros count as ones.
    const float window = met[result] == TapUse::some ? static_cast<float>(channels_) : windows[result];
    verdict.empty_windows[result] = met[result] == TapUse::none;
    if (met[result] != TapUse::none && strongest > largest_ratio_ * window) return {.has_outlier = true};
  }
  return verdict;
}

void WinogradGuard::clear_empty(const WinogradTile& tile, const Verdict& verdict, const Destination& to) const {
  const TileResults results = tiles_.results_of(tile);
  const float* row = zeros();
  for (Index result = 0; result < result_count(tile); ++result) {
    if (!verdict.empty_windows[result]) continue;
    const Index offset =
        (result / results.columns * results.row_stride) + (result % results.columns * results.column_stride);
    simd_.multiply(
        {.rows = std::span(&row, 1), .panel = row, .columns = outputs_, .to = to.at(offset, 0), .stride = outputs_});
  }
}

void WinogradGuard::convolve_plainly(const WinogradTile& tile, const float* input, const float* weights,
                                     const Destination& to) const {
  const Index depth = window_.taps() * channels_;
  std::vector<float> windows(result_count(tile) * depth);
  for (const Piece& piece : window_.pieces) {
    WinogradTiles::Pixels pixels;
    tiles_.find_pixels(tile, piece, input, zeros(), pixels);
    for_each_product(window_, tile, piece, [&](Index result, Index tap, Index place) {
      std::copy_n(pixels[place], channels_, &windows[(result * depth) + (tap * channels_)]);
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
