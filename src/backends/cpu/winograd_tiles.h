// How a convolution of any window, stride and dilation is cut up for one of Winograd's methods.
//
// The window is cut into pieces of the method's taps; the last of them are filled up with zeros. A tile's pixels are
// transformed once for each piece, and the pieces then follow one another in the depth of each place's product. Along
// an axis that is not transformed, a tile has one result and a piece one tap.
//
// With 7 taps, a dilation of 2 and F(5, 4); the dots belong to the next tile:
//
//   results                 r . r . r . r . r
//   pixels for taps 0 to 3  x . x . x . x . x . x . x . x
//   pixels for taps 4 to 6                  x . x . x . x . x . x . x . 0
#pragma once

#include "backends/cpu/conv.h"
#include "backends/cpu/simd/winograd.h"

namespace propfan::cpu {

constexpr std::size_t tile_rank = 3;
using TileIndex = std::array<Index, tile_rank>;

/// What does not depend on the input's size. Spatial axes of size 1 lead, so that there are `tile_rank`.
struct WinogradWindow {
  struct Axis {
    Index taps;  // of the whole window
    Index stride;
    Index dilation;
    Index size = 1;
    Index points = 1;
    Index result_step = 1;  // between the results of a tile
    Index tap_step = 1;     // between the taps of a piece
  };
  struct Piece {
    TileIndex first;
    TileIndex taps;
  };

  /// Two axes are the last two, and one is that which saves most.
  WinogradWindow(const ir::Node& node, const WinogradMethod& method);

  [[nodiscard]] Index taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  /// Where a tap of a piece lies in the whole window.
  [[nodiscard]] TileIndex tap_of(const Piece& piece, const TileIndex& tap) const;
  [[nodiscard]] Index flat_tap(const TileIndex& tap) const {
    return (((tap[0] * axes[1].taps) + tap[1]) * axes[2].taps) + tap[2];
  }
  [[nodiscard]] Index place_of(const TileIndex& point) const {
    return (((point[0] * axes[1].points) + point[1]) * axes[2].points) + point[2];
  }

  WinogradMethod method;
  std::array<Axis, tile_rank> axes;
  std::size_t column_axis = 0;  // the last that is transformed
  std::vector<Piece> pieces;
};

/// Calls `visit(index)` for each index below these sizes, in row-major order.
template <class Visit>
void for_each_index(const TileIndex& sizes, const Visit& visit) {
  for (Index z = 0; z < sizes[0]; ++z) {
    for (Index y = 0; y < sizes[1]; ++y) {
      for (Index x = 0; x < sizes[2]; ++x) visit(TileIndex{z, y, x});
    }
  }
}

struct WinogradTile {
  Index image;
  TileIndex first;    // its first result
  TileIndex results;  // how many lie inside the image
};

class WinogradTiles {
 public:
  using Pixels = std::array<const float*, most_winograd_places>;

  WinogradTiles(const WinogradWindow& window, Geometry geometry);

  [[nodiscard]] const WinogradWindow& window() const { return window_; }
  [[nodiscard]] const Geometry& geometry() const { return geometry_; }
  [[nodiscard]] Index count() const { return geometry_.batch * counts_[0] * counts_[1] * counts_[2]; }
  [[nodiscard]] WinogradTile locate(Index number) const;

  /// Those in the padding, and those that none of the tile's results needs, are `zeros`.
  void find_pixels(const WinogradTile& tile, const WinogradWindow::Piece& piece, const float* input, const float* zeros,
                   Pixels& to) const;
  /// Of one of the tile's results, in floats.
  [[nodiscard]] Index result_offset(const WinogradTile& tile, const TileIndex& result = {}) const;
  [[nodiscard]] TileResults results_of(const WinogradTile& tile) const;
  /// Calls `visit(offset, floats)` for stretches of the result that make up the tiles from `first` up to `end`.
  void for_each_stretch(Index first, Index end, const std::function<void(Index, Index)>& visit) const;

 private:
  const WinogradWindow& window_;
  Geometry geometry_;
  TileIndex counts_;
  TileIndex result_strides_;  // between the results of a tile, in floats
};

}  // namespace propfan::cpu
