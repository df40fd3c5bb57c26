// Kernels that put constant weights into the order in which a tactic reads them.

#ifdef KERNEL_pack_for_hopper
/// To [block of 64 of the depth][column][64], with each row of 128 bytes swizzled as the tensor cores expect. Each tap
/// starts a new block. Within 32 columns, the order gives each thread of a quad eight adjacent ones.
extern "C" __global__ void pack_for_hopper(const unsigned short* weights, unsigned short* packed, int64 count,
                                           int64 packed_width, int64 width, int64 taps, int64 channels,
                                           int64 column_stride, int64 depth_stride) {
  begin_kernel();
  const int64 item = thread_index();
  if (item >= count) return;
  const int64 place = item / 8 % packed_width;
  const int64 block = item / 8 / packed_width;
  const int64 column = place / 32 * 32 + place % 8 / 2 * 8 + place % 32 / 8 * 2 + place % 2;
  const int64 blocks_per_tap = (channels + 63) / 64;
  const int64 tap = block / blocks_per_tap;
  const int64 first = block % blocks_per_tap * 64 + (item % 8 ^ place % 8) * 8;
  Vector<unsigned short, 8> eight{};
  for (int i = 0; i < 8; ++i) {
    if (column < width && tap < taps && first + i < channels) {
      eight.at[i] = weights[column * column_stride + (tap * channels + first + i) * depth_stride];
    }
  }
  store_vector(packed + item * 8, eight);
}
#endif

#ifdef KERNEL_pack_for_depthwise
/// From [channel][tap] to [tap][channel].
extern "C" __global__ void pack_for_depthwise(const Type::Stored* weights, Type::Stored* packed, int64 channels,
                                              int64 taps) {
  begin_kernel();
  const int64 item = thread_index();
  if (item < channels * taps) packed[item] = weights[item % channels * taps + item / channels];
}
#endif
