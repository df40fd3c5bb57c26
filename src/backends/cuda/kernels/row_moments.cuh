// The moments by which a product tells later ones how to normalise its result's rows (passes/fold_norms.h).
//
// A row has a *slot* for every 32 columns. A kernel takes whatever *span* of slots it has together, and leaves its mean
// and variance in each of them. So a reader may take every slot, or the first of each span. Eight rows lie together, as
// [1 + rows / 8][slots][8], and the very first number is the length of the spans, of which only a row's last is
// shorter.
#pragma once

INLINE int64 slot_at(int64 row, int slots, int slot) { return (((row >> 3) + 1) * slots + slot) * 8 + (row & 7); }

/// Joins numbers, or the moments of shares of them, of which each of Threads adjacent threads has some. Whole warps
/// take part.
template <int Threads>
class MomentSums {
 public:
  /// Distances from one of the numbers do not cancel, however far all are from zero.
  INLINE explicit MomentSums(float first) : origin_(Threads > 1 ? __shfl_sync(~0U, first, 0, Threads) : first) {}

  template <int Count>
  INLINE void add(const float (&values)[Count], bool wanted = true) {
    float sum = values[0] - origin_;
    float squares = sum * sum;
#pragma unroll
    for (int i = 1; i < Count; ++i) {
      sum += values[i] - origin_;
      squares = fmaf(values[i] - origin_, values[i] - origin_, squares);
    }
    sum_ += wanted ? sum : 0;
    squares_ += wanted ? squares : 0;
  }

  /// The moments of so many slots.
  INLINE void add(float2 share, float slots) {
    sum_ += slots * (share.x - origin_);
    squares_ += slots * fmaf(share.x - origin_, share.x - origin_, share.y);
  }

  /// The mean and the variance. `weight` is one over the count of all threads' additions.
  INLINE float2 finish(float weight) const {
    const auto plus = [](float a, float b) { return a + b; };
    const float shift = reduce_across<Threads>(sum_, plus) * weight;
    const float variance = reduce_across<Threads>(squares_, plus) * weight - shift * shift;
    return {origin_ + shift, variance < 0 ? 0 : variance};
  }

 private:
  float origin_;
  float sum_ = 0;
  float squares_ = 0;
};

#ifdef KERNEL_row_moments
/// A thread for each slot, after a tactic that does not write them.
extern "C" __global__ void row_moments(Late<const Type::Stored> late_x, Late<float2> late_moments, int64 rows,
                                       int slots) {
  const Waited waited = begin_kernel();
  const int64 item = thread_index();
  if (item >= rows * slots) return;
  if (item == 0) late_moments.after(waited)->x = 1;
  const auto x = Elements<Type, 32>::load(late_x.after(waited) + item * 32);
  float values[32];
#pragma unroll
  for (int i = 0; i < 32; ++i) values[i] = x[i];
  MomentSums<1> sums(values[0]);
  sums.add(values);
  late_moments.after(waited)[slot_at(item / slots, slots, item % slots)] = sums.finish(1.0F / 32);
}
#endif
