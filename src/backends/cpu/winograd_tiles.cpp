// Along each axis, `result_step` tiles interleave to fill a cell of `size * result_step` results, and cells follow.
#include "backends/cpu/winograd_tiles.h"

#include <numeric>

namespace propfan::cpu {
namespace {

using WindowAxis = WinogradWindow::Axis;

/// The results of a tile and the taps of a piece must move through the input by the same step.
WindowAxis transformed(WindowAxis axis, const WinogradMethod& method) {
  const Index common = std::gcd(axis.stride, axis.dilation);
  axis.size = method.size;
  axis.points = method.points();
  axis.result_step = axis.dilation / common;
  axis.tap_step = axis.stride / common;
  return axis;
}

struct Cut {
  Index first;
  Index taps;
};

std::vector<Cut> cut_taps(const WindowAxis& axis) {
  const Index most = axis.points - axis.size + 1;
  std::vector<Cut> cuts;
  for (Index first = 0; first < axis.taps; ++first) {
    if (first / axis.tap_step % most == 0)
      cuts.push_back({.first = first, .taps = std::min(most, divide_up(axis.taps - first, axis.tap_step))});
  }
  return cuts;
}

}  // namespace

WinogradWindow::WinogradWindow(const ir::Node& node, const WinogradMethod& method) : method(method) {
  const ir::Ints& strides = node.attributes.ints("strides");
  axes.fill({.taps = 1, .stride = 1, .dilation = 1});
  for (std::size_t i = 0; i < strides.size(); ++i) {
    axes[tile_rank - strides.size() + i] = {.taps = node.input(1).shape()[i + 1].constant(),
                                            .stride = strides[i],
                                            .dilation = node.attributes.ints("dilations")[i]};
  }
  const auto pieces_by_tap = [&](const WindowAxis& axis) {
    return static_cast<double>(cut_taps(transformed(axis, method)).size()) / static_cast<double>(axis.taps);
  };
  for (std::size_t axis = 1; axis < tile_rank; ++axis) {
    if (method.axes == 2 || pieces_by_tap(axes[axis]) <= pieces_by_tap(axes[column_axis])) column_axis = axis;
  }
  for (int back = 0; back < method.axes; ++back)
    axes[column_axis - back] = transformed(axes[column_axis - back], method);

  for (const Cut& z : cut_taps(axes[0])) {
    for (const Cut& y : cut_taps(axes[1])) {
      for (const Cut& x : cut_taps(axes[2]))
        pieces.push_back({.first = {z.first, y.first, x.first}, .taps = {z.taps, y.taps, x.taps}});
    }
  }
}

TileIndex WinogradWindow::tap_of(const Piece& piece, const TileIndex& tap) const {
  TileIndex whole = piece.first;
  for (std::size_t i = 0; i < tile_rank; ++i) whole[i] += tap[i] * axes[i].tap_step;
  return whole;
}

WinogradTiles::WinogradTiles(const WinogradWindow& window, Geometry geometry)
    : window_(window), geometry_(std::move(geometry)) {
  for (std::size_t i = 0; i < tile_rank; ++i) {
    const Index step = window.axes[i].result_step;
    const Index cell = window.axes[i].size * step;
    counts_[i] = (geometry_.output[i] / cell * step) + std::min(geometry_.output[i] % cell, step);
    result_strides_[i] = step * count_of(geometry_.output, i + 1, tile_rank) * geometry_.output_channels;
  }
}

WinogradTile WinogradTiles::locate(Index number) const {
  WinogradTile tile{.image = 0, .first = {}, .results = {1, 1, 1}};
  for (std::size_t i = tile_rank; i-- > 0;) {
    if (geometry_.output[i] == 1) continue;
    const WindowAxis& axis = window_.axes[i];
    const Index step = axis.result_step;
    const Index own = number % counts_[i];
    number /= counts_[i];
    tile.first[i] = step == 1 ? own * axis.size : (own / step * step * axis.size) + (own % step);
    const Index left = geometry_.output[i] - tile.first[i];
    tile.results[i] = left >= axis.size * step ? axis.size : divide_up(left, step);
  }
  tile.image = number;
  return tile;
}

void WinogradTiles::find_pixels(const WinogradTile& tile, const WinogradWindow::Piece& piece, const float* input,
                                const float* zeros, Pixels& to) const {
  constexpr Index outside = -(Index{1} << 60);  // stays negative in any sum
  std::array<std::array<Index, 8>, tile_rank> offsets;
  Index stride = geometry_.input_channels;
  for (std::size_t i = tile_rank; i-- > 0; stride *= geometry_.input[i]) {
    const WindowAxis& axis = window_.axes[i];
    const Index needed = tile.results[i] + piece.taps[i] - 1;
    Index position = (tile.first[i] * axis.stride) + (piece.first[i] * axis.dilation) - geometry_.before[i];
    for (Index point = 0; point < axis.points; ++point, position += axis.result_step * axis.stride) {
      const bool is_inside = point < needed && position >= 0 && position < geometry_.input[i];
      offsets[i][point] = is_inside ? position * stride : outside;
    }
  }
  const float* image = input + (tile.image * stride);
  const float** pixel = to.data();
  for_each_index({window_.axes[0].points, window_.axes[1].points, window_.axes[2].points}, [&](const TileIndex& point) {
    const Index offset = offsets[0][point[0]] + offsets[1][point[1]] + offsets[2][point[2]];
    *pixel++ = offset >= 0 ? image + offset : zeros;
  });
}

Index WinogradTiles::result_offset(const WinogradTile& tile, const TileIndex& result) const {
  Index pixel = tile.image;
  for (std::size_t i = 0; i < tile_rank; ++i)
    pixel = (pixel * geometry_.output[i]) + tile.first[i] + (result[i] * window_.axes[i].result_step);
  return pixel * geometry_.output_channels;
}

TileResults WinogradTiles::results_of(const WinogradTile& tile) const {
  return {.rows = window_.method.axes == 2 ? tile.results[1] : 1,
          .columns = tile.results[window_.column_axis],
          .row_stride = result_strides_[1],
          .column_stride = result_strides_[window_.column_axis]};
}

void WinogradTiles::for_each_stretch(Index first, Index end, const std::function<void(Index, Index)>& visit) const {
  const Index step = window_.axes[2].result_step;
  const Index size = window_.axes[2].size;
  for (Index taken = 0; first < end; first += taken) {
    const WinogradTile tile = locate(first);
    const Index across = first % counts_[2];
    const Index in_line = std::min(end - first, counts_[2] - across);
    // Whole cells are one stretch in each line. A part of a cell has one for each result of a tile.
    const bool has_cells = across % step == 0 && in_line >= step;
    taken = has_cells ? in_line / step * step : std::min(in_line, step - (across % step));
    for_each_index({tile.results[0], tile.results[1], has_cells ? 1 : tile.results[2]}, [&](const TileIndex& result) {
      const Index left = geometry_.output[2] - tile.first[2] - (result[2] * step);
      visit(result_offset(tile, result), std::min(has_cells ? taken * size : taken, left) * geometry_.output_channels);
    });
  }
}

}  // namespace propfan::cpu
