// Where the tiled products' packing (pack.cuh) has the 16-bit weights of a MatMul.
#pragma once

constexpr int packed_width_of(int width) { return (width + 31) / 32 * 32; }

/// Within each 32, the order that leaves a thread adjacent results. It is its own inverse.
INLINE int shuffled(int i) { return i / 32 * 32 + i % 8 / 2 * 8 + i % 32 / 8 * 2 + i % 2; }

INLINE int column_at(int place, int width, bool gated) {
  const int i = shuffled(place);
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
