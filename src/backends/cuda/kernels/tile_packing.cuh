// Where the tiled products' packing (pack.cuh) has each column, and the 16-bit weights of a MatMul.
#pragma once

constexpr int packed_width_of(int width) { return (width + 31) / 32 * 32; }

/// The order that leaves each thread of a quad `adjacent` results in a row. For 8 it is its own inverse:
///
///   place    0 1  2 3   4  5   6  7   8 9  10 11 ...
///   thread    0    1     2      3      0     1
///   column   0 1  8 9  16 17  24 25   2 3  10 11 ...
INLINE int shuffled(int i, int adjacent = 8) {
  const int span = 4 * adjacent;
  return i / span * span + i % 8 / 2 * adjacent + i % span / 8 * 2 + i % 2;
}

/// A gate's halves alternate in runs of 32.
INLINE int column_at(int place, int width, bool gated, int adjacent = 8) {
  const int i = shuffled(place, adjacent);
  return gated ? i / 64 * 32 + i % 32 + i / 32 % 2 * (width / 2) : i;
}

INLINE int place_of(int column, int width, bool gated) {
  if (!gated) return shuffled(column);
  const int half = column >= width / 2;
  const int i = column - half * (width / 2);
  return shuffled(i / 32 * 64 + half * 32 + i % 32);
}

/// In units of 16 bytes: where a column has its weights from the depth 8 * `piece` on.
INLINE int64 piece_at(int place, int piece, int packed_width) {
  return (static_cast<int64>(piece / 8) * packed_width + place) * 8 + (piece % 8 ^ place % 8);
}
