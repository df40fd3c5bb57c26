// Kernels that put constant weights into the order in which a tactic reads them.

#ifdef KERNEL_pack_for_tensor_cores
#include "mma.cuh"
#include "tile_packing.cuh"

/// To [block of the depth][column][128 bytes], each row swizzled as the main loops expect. Each tap starts
/// a new block. The columns are in the order of `column_at`. Floats are rounded to TF32.
extern "C" __global__ void pack_for_tensor_cores(Late<const Type::Stored> late_weights, Late<Type::Stored> late_packed,
                                                 int64 count, int64 packed_width, int64 width, int64 taps,
                                                 int64 channels, int64 column_stride, int64 depth_stride, int adjacent,
                                                 int64 groups, int gated) {
  constexpr int each = 16 / sizeof(Type::Stored);
  const Waited waited = begin_kernel();
  auto* weights = late_weights.after(waited);
  auto* packed = late_packed.after(waited);
  const int64 item = thread_index();
  if (item >= count) return;
  const int64 place = item / 8 % packed_width;
  const int64 block = item / 8 / packed_width;
  int64 column = column_at(static_cast<int>(place), static_cast<int>(width), gated != 0, adjacent);
  // Each group's columns are padded on their own.
  const int64 in_group = column % (packed_width / groups);
  column = in_group < width / groups ? column / (packed_width / groups) * (width / groups) + in_group : width;
  const int64 blocks_per_tap = (channels + 8 * each - 1) / (8 * each);
  const int64 tap = block / blocks_per_tap;
  const int64 first = (block % blocks_per_tap * 8 + (item % 8 ^ place % 8)) * each;
  Vector<Type::Stored, each> chunk{};
  for (int i = 0; i < each; ++i) {
    if (column < width && tap < taps && first + i < channels) {
      chunk.at[i] = weights[column * column_stride + (tap * channels + first + i) * depth_stride];
    }
    if constexpr (each == 4) chunk.at[i] = __uint_as_float(round_to_tf32(__float_as_uint(chunk.at[i])));
  }
  store_vector(packed + item * each, chunk);
}
#endif

#ifdef KERNEL_pack_for_exact
/// To [64 columns][depth, in whole sixteens][64].
extern "C" __global__ void pack_for_exact(Late<const float> late_weights, Late<float> late_packed, int64 count,
                                          int64 width, int64 depth, int64 column_stride, int64 depth_stride) {
  const Waited waited = begin_kernel();
  auto* weights = late_weights.after(waited);
  auto* packed = late_packed.after(waited);
  const int64 item = thread_index();
  if (item >= count) return;
  const int64 padded_depth = (depth + 15) / 16 * 16;
  const int64 k = item / 64 % padded_depth;
  const int64 column = item / 64 / padded_depth * 64 + item % 64;
  packed[item] = k < depth && column < width ? weights[column * column_stride + k * depth_stride] : 0;
}
#endif

#ifdef KERNEL_pack_transposed
/// From [row][column] to [column][row].
extern "C" __global__ void pack_transposed(Late<const Type::Stored> late_weights, Late<Type::Stored> late_packed,
                                           int64 rows, int64 columns) {
  const Waited waited = begin_kernel();
  auto* weights = late_weights.after(waited);
  auto* packed = late_packed.after(waited);
  const int64 item = thread_index();
  if (item < rows * columns) packed[item] = weights[item % rows * columns + item / rows];
}
#endif
