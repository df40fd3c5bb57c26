// Kernels that walk along one axis of a tensor [outer, length, inner]. A block takes one line at a time when lines are
// long or few, and otherwise each thread takes its own. The includer defines Type.

using Stored = Type::Stored;
using Wide = Type::Wide;

constexpr int threads = 256;

/// The part of a line that this thread walks; `line` is -1 if it has none.
struct Share {
  int64 line;
  int64 first_element;
  int64 begin;
  int64 end;
};

INLINE Share own_share(int64 lines, int64 length, int64 inner, bool together) {
  const int64 line = together ? blockIdx.x : thread_index();
  const int64 each = (length + threads - 1) / threads;
  const int64 begin = together ? min(length, threadIdx.x * each) : 0;
  return {line < lines ? line : -1, line / inner * length * inner + line % inner, begin,
          together ? min(length, begin + each) : length};
}

#ifdef KERNEL_prefix_scan
// The includer also defines combine() and IDENTITY.
extern "C" __global__ void __launch_bounds__(threads)
    prefix_scan(Late<const Stored> late_x, Late<Stored> late_out, int64 lines, int64 length, int64 inner, int together,
                Late<Reports> late_reports, int site) {
  __shared__ Wide totals[threads / 32];
  const Waited waited = begin_kernel();
  auto* x = late_x.after(waited);
  auto* out = late_out.after(waited);
  const Share share = own_share(lines, length, inner, together);
  if (share.line < 0) return;
  Wide total = IDENTITY;
  if (together) {
    for (int64 i = share.begin; i < share.end; ++i)
      total = combine(total, Type::decode(x[share.first_element + i * inner]));
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const Wide earlier = __shfl_up_sync(~0U, total, step);
      if (lane >= step) total = combine(earlier, total);
    }
    if (lane == 31) totals[threadIdx.x / 32] = total;
    const Wide in_warp = __shfl_up_sync(~0U, total, 1);
    __syncthreads();
    total = IDENTITY;
    for (int warp = 0; warp < threadIdx.x / 32; ++warp) total = combine(total, totals[warp]);
    if (lane > 0) total = combine(total, in_warp);
  }
  for (int64 i = share.begin; i < share.end; ++i) {
    total = combine(total, Type::decode(x[share.first_element + i * inner]));
    check_range({static_cast<float>(total)}, late_reports.after(waited), site);
    out[share.first_element + i * inner] = Type::encode(total);
  }
}
#endif

#ifdef KERNEL_arg_reduce
// The includer also defines the constants wants_largest and wants_last.
struct Candidate {
  Wide value;
  int64 index;  // -1 for none
};

INLINE Candidate better(Candidate a, Candidate b) {
  if (a.index < 0 || b.index < 0) return a.index < 0 ? b : a;
  const bool a_is_nan = a.value != a.value;
  const bool b_is_nan = b.value != b.value;
  if (a_is_nan != b_is_nan) return a_is_nan ? a : b;
  if (a_is_nan || a.value == b.value) return (a.index > b.index) == wants_last ? a : b;
  return (a.value > b.value) == wants_largest ? a : b;
}

extern "C" __global__ void __launch_bounds__(threads)
    arg_reduce(Late<const Stored> late_x, Late<int64> late_out, int64 lines, int64 length, int64 inner, int together) {
  __shared__ Candidate found[threads];
  const Waited waited = begin_kernel();
  auto* x = late_x.after(waited);
  auto* out = late_out.after(waited);
  const Share share = own_share(lines, length, inner, together);
  if (share.line < 0) return;
  Candidate best{0, -1};
#pragma unroll 8
  for (int64 i = together ? threadIdx.x : 0; i < length; i += together ? threads : 1) {
    best = better(best, {Type::decode(x[share.first_element + i * inner]), i});
  }
  for (int half = together ? threads / 2 : 0; half > 0; half /= 2) {
    found[threadIdx.x] = best;
    __syncthreads();
    if (threadIdx.x < half) best = better(best, found[threadIdx.x + half]);
    __syncthreads();
  }
  if (!together || threadIdx.x == 0) out[share.line] = best.index;
}
#endif

#ifdef KERNEL_suppress
/// A block for each group of boxes. It goes through them in order, and each one that is kept strikes out later ones.
extern "C" __global__ void __launch_bounds__(1024)
    suppress(Late<const float4> late_boxes, Late<const unsigned char> late_valid, Late<const float> late_limit,
             Late<unsigned char> late_kept, int64 count, int64 wanted) {
  const Waited waited = begin_kernel();
  auto* boxes = late_boxes.after(waited);
  auto* valid = late_valid.after(waited);
  auto* limit = late_limit.after(waited);
  auto* kept = late_kept.after(waited);
  boxes += blockIdx.x * count;
  valid += blockIdx.x * count;
  kept += blockIdx.x * count;
  for (int64 i = threadIdx.x; i < count; i += blockDim.x) kept[i] = valid[i] != 0;
  __syncthreads();
  // Rounded step by step, as on the host, so that a box exactly at the limit has the same fate.
  const auto area = [](float height, float width) { return __fmul_rn(height, width); };
  for (int64 i = 0; i < count; ++i) {
    if (!kept[i]) continue;
    if (--wanted <= 0) {
      // The threads that are slower to get here read no later box.
      for (int64 j = i + 1 + threadIdx.x; j < count; j += blockDim.x) kept[j] = 0;
      return;
    }
    const float4 a = boxes[i];
    for (int64 j = i + 1 + threadIdx.x; j < count; j += blockDim.x) {
      const float4 b = boxes[j];
      const float shared =
          area(fmaxf(fminf(a.z, b.z) - fmaxf(a.x, b.x), 0), fmaxf(fminf(a.w, b.w) - fmaxf(a.y, b.y), 0));
      const float both = area(a.z - a.x, a.w - a.y) + area(b.z - b.x, b.w - b.y) - shared;
      if (shared > 0 && shared / both > *limit) kept[j] = 0;
    }
    __syncthreads();
  }
}
#endif
