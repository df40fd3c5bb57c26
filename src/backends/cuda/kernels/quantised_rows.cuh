// Rows of quantised weights, as ir/quantised_rows.h describes them.
//
// The includer defines the type Scale, and the constants bits, block, has_zero_points, scales_offset,
// zero_points_offset and row_bytes.
#pragma once

constexpr float middle_code = 1 << (bits - 1);

/// Entry `index` of the scales or the zero points that start at `part`.
INLINE float scale_at(const unsigned char* part, int index) {
  return Scale::decode(reinterpret_cast<const Scale::Stored*>(part)[index]);
}

#ifdef KERNEL_dequantise
#include "tile_packing.cuh"

/// Widens the weights to Type: into the packing of the tiled products if `tiled`, else to [width][depth]. A thread
/// makes eight weights in each of four blocks of 64, for a band of `places` columns from `first` on. The includer also
/// defines depth, width, places and gated.
extern "C" __global__ void __launch_bounds__(256)
    dequantise(Late<const unsigned char> late_rows, Late<Type::Stored> late_out, int first) {
  constexpr int padded_depth = tiled ? (depth + 63) / 64 * 64 : depth;
  const int place = thread_index() / 8 % places;
  const int start = thread_index() / 8 / places * 256 + threadIdx.x % 8 * 8;
  const int column = tiled ? column_at(first + place, width, gated) : place;
  const Waited waited = begin_kernel();
  const unsigned char* row = late_rows.after(waited) + static_cast<int64>(column) * row_bytes;
  auto* out = late_out.after(waited);

  float weights[4][8] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int k = start + 64 * i;
    if (k >= depth || column >= width) continue;
    const auto codes = load_vector<bits / 2>(reinterpret_cast<const unsigned short*>(row + k / 8 * bits));
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int index = (block % 8 == 0 ? k : k + j) / block;
      const float code = codes.at[j * bits / 16] >> j * bits % 16 & ((1 << bits) - 1);
      const float zero = has_zero_points ? scale_at(row + zero_points_offset, index) : middle_code;
      weights[i][j] = (code - zero) * scale_at(row + scales_offset, index);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int k = start + 64 * i;
    if (k >= padded_depth) break;
    store_elements<Type, 8>(out + (tiled ? 8 * piece_at(place, k / 8, places) : static_cast<int64>(place) * depth + k),
                            weights[i]);
  }
}
#endif
