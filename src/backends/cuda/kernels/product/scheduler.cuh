// Which tile of a product a block computes.
//
// The includer defines these constants:
//   tile_rows, tile_columns
//   grouped                  each tile lies in one group of columns, and reads that group's channels
#pragma once

#include "product/params.cuh"

/// Where a tile starts.
struct Corner {
  int x;
  int y;
  int end;  // of its group's columns
  int packed_x;
  int group;
};

/// Tiles that run together share the larger operand, so that it is read from memory once. If Banded, they spread over
/// several lines of tiles at a time, for caches that cannot hold the other operand whole. Of a `pair` of tiles, one
/// below the other, this is number `member`.
template <bool Banded>
INLINE Corner corner_of(const ProductParams& p, int tile, int pair = 1, int member = 0) {
  if (p.backwards) tile = p.tiles_down * p.tiles_across - 1 - tile;
  const bool down_first = p.width > p.height;
  const int length = down_first ? p.tiles_down : p.tiles_across;
  constexpr int band = Banded ? ProductParams::band : 1;
  int line = quotient(static_cast<unsigned>(tile) / band, p.by_line) * band;
  int place = tile - line * length;
  if constexpr (Banded) {
    const int lines = min(band, (down_first ? p.tiles_across : p.tiles_down) - line);
    const int along = lines == band ? static_cast<unsigned>(place) / band : quotient(place, p.by_last_band);
    line += place - along * lines;
    place = along;
  }
  const int down = down_first ? place : line;
  const int across = down_first ? line : place;
  const int row = (pair > 1 ? 2 * down + member : down) * tile_rows;
  if constexpr (!grouped) return Corner{p.first_column + across * tile_columns, row, p.width, across * tile_columns, 0};
  const int tiles_each = (p.group_width + tile_columns - 1) / tile_columns;
  const int group = quotient(across, p.by_group_tiles);
  const int x = (across - group * tiles_each) * tile_columns;
  return Corner{group * p.group_width + x, row, (group + 1) * p.group_width, group * p.packed_group_width + x, group};
}
