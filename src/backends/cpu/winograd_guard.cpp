// The exact test for an outlier, and the way round it.
#include "backends/cpu/winograd_guard.h"

namespace propfan::cpu {

bool has_outlier(const Routines& simd, const WinogradTile& tile) {
  const Index side = tile.size + 2;
  std::array<float, 36> energies;
  float strongest = 0;
  for (Index pixel = 0; pixel < side * side; ++pixel) {
    energies[pixel] = simd.energy(tile.pixels[pixel], tile.channels);
    if (!std::isfinite(energies[pixel])) return true;
    strongest = std::max(strongest, energies[pixel]);
  }
  const Index first_tap = tile.has_filler_taps ? 1 : 0;
  for (Index y = 0; y < tile.height; ++y) {
    for (Index x = 0; x < tile.width; ++x) {
      float window = 0;
      for (Index row = y + first_tap; row < y + 3; ++row) {
        for (Index column = x + first_tap; column < x + 3; ++column) window += energies[row * side + column];
      }
      // Zeros have no scale. They count as ones, so that a sparse image of ordinary numbers stays fast.
      if (strongest > largest_energy_ratio * (window > 0 ? window : static_cast<float>(tile.channels))) return true;
    }
  }
  return false;
}

void convolve_plainly(const Routines& simd, const WinogradTile& tile, const float* weights, Index outputs,
                      const Destination& to, Index row_stride) {
  const Index side = tile.size + 2;
  const Index channels = tile.channels;
  const Index depth = 9 * channels;
  std::vector<float> pixels(side * side * channels);
  for (Index pixel = 0; pixel < side * side; ++pixel) {
    std::copy_n(tile.pixels[pixel], channels, &pixels[pixel * channels]);
  }
  const std::array<Run, 3> runs = {
      {{0, 3 * channels}, {side * channels, 3 * channels}, {2 * side * channels, 3 * channels}}};
  std::vector<float> panel(depth * simd.panel_width);
  for (Index column = 0; column < outputs; column += simd.panel_width) {
    const Index columns = std::min(simd.panel_width, outputs - column);
    simd.pack_panel(weights + column * depth, 1, depth, depth, columns, panel.data());
    for (Index y = 0; y < tile.height; ++y) {
      std::array<const float*, 4> windows;
      for (Index x = 0; x < tile.width; ++x) windows[x] = &pixels[(y * side + x) * channels];
      simd.multiply({.rows = std::span(windows).first(tile.width),
                     .runs = runs,
                     .panel = panel.data(),
                     .columns = columns,
                     .to = to.at(y * row_stride, column),
                     .stride = outputs});
    }
  }
}

}  // namespace propfan::cpu
