// Kernels for trying tactics: they make operands and compare results. The includer defines Type.

#ifdef KERNEL_fill_randomly
extern "C" __global__ void fill_randomly(Late<Type::Stored> late_out, int64 count, uint64 key, float scale) {
  const Waited waited = begin_kernel();
  auto* out = late_out.after(waited);
  if (thread_index() < count)
    out[thread_index()] = Type::encode((2 * scalar::random(key, thread_index(), false) - 1) * scale);
}
#endif

#ifdef KERNEL_compare_results
/// Raises `largest` to the largest difference and the largest expected magnitude. As integers, floats that are not
/// negative keep their order, and NaN is above them all.
extern "C" __global__ void compare_results(Late<const Type::Stored> late_actual, Late<const Type::Stored> late_expected,
                                           int64 count, Late<unsigned> late_largest) {
  const Waited waited = begin_kernel();
  auto* actual = late_actual.after(waited);
  auto* expected = late_expected.after(waited);
  auto* largest = late_largest.after(waited);
  unsigned found[2] = {};
  for (int64 i = thread_index(); i < count; i += gridDim.x * blockDim.x) {
    const float wanted = Type::decode(expected[i]);
    found[0] = max(found[0], __float_as_uint(static_cast<float>(Type::decode(actual[i])) - wanted) & 0x7fffffff);
    found[1] = max(found[1], __float_as_uint(wanted) & 0x7fffffff);
  }
  for (int i = 0; i < 2; ++i) {
    const unsigned most = __reduce_max_sync(~0U, found[i]);
    if (threadIdx.x % 32 == 0) atomicMax(largest + i, most);
  }
}
#endif
