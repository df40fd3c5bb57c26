// Kernels for trying tactics: they make operands and compare results. The includer defines Type.

#ifdef KERNEL_fill_randomly
extern "C" __global__ void fill_randomly(Late<Type::Stored> late_out, int64 count, uint64 key, float scale,
                                         int64 rounds) {
  const Waited waited = begin_kernel();
  auto* out = late_out.after(waited);
  const float value = (2 * scalar::random(key, thread_index(), false) - 1) * scale;
  if (thread_index() < count) out[thread_index()] = Type::encode(rounds != 0 ? rintf(value) : value);
}
#endif

#ifdef KERNEL_compare_results
/// Raises `found` to the largest difference and the largest finite expected magnitude. As integers, floats that are not
/// negative keep their order, and NaN is above them all. Unless `tolerance` is negative, an element that differs by
/// more gets a strike, and `found` also has how many did, and the most strikes of any.
extern "C" __global__ void compare_results(Late<const Type::Stored> late_actual, Late<const Type::Stored> late_expected,
                                           int64 count, float tolerance, Late<unsigned char> late_strikes,
                                           Late<unsigned> late_found) {
  const Waited waited = begin_kernel();
  auto* actual = late_actual.after(waited);
  auto* expected = late_expected.after(waited);
  auto* strikes = late_strikes.after(waited);
  auto* found = late_found.after(waited);
  unsigned largest[2] = {};
  unsigned outliers = 0;
  for (int64 i = thread_index(); i < count; i += gridDim.x * blockDim.x) {
    const float wanted = Type::decode(expected[i]);
    // An epilogue may have no finite value for made-up operands.
    if (!(fabsf(wanted) < infinity())) continue;
    const float difference = fabsf(static_cast<float>(Type::decode(actual[i])) - wanted);
    largest[0] = max(largest[0], __float_as_uint(difference) & 0x7fffffff);
    largest[1] = max(largest[1], __float_as_uint(wanted) & 0x7fffffff);
    if (tolerance < 0 || difference <= tolerance) continue;
    ++outliers;
    atomicMax(found + 3, static_cast<unsigned>(++strikes[i]));
  }
  for (int i = 0; i < 2; ++i) {
    const unsigned most = warp_max(largest[i]);
    if (threadIdx.x % 32 == 0) atomicMax(found + i, most);
  }
  outliers = warp_add(outliers);
  if (threadIdx.x % 32 == 0) atomicAdd(found + 2, outliers);
}
#endif
