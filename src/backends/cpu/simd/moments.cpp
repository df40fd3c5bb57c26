// A few rows are summed as differences from the first of them, which then moves those sums to the origin.
#include "backends/cpu/simd/moments.h"

#include <algorithm>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/moments.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

/// For `Vectors` whole vectors of columns, or for `count` columns of one.
template <Index Vectors>
HWY_INLINE void add_columns(const float* x, Index rows, Index stride, Index at, Index count, const PowerSums& sums) {
  Vector pivots[Vectors];
  Vector firsts[Vectors];
  Vector seconds[Vectors];
  PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) {
    pivots[v] = load(x + at + (v * lanes), count);
    firsts[v] = seconds[v] = splat(0);
  }
  // The next rows are fetched in the order of their memory, at the rate at which these are read.
  auto ahead = reinterpret_cast<std::uintptr_t>(x) + (((rows * stride) + (at * rows)) * sizeof(float));
  for (Index row = 0; row < rows; ++row) {
    PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v, ahead += lanes * sizeof(float)) {
      if (v * lanes % line_floats == 0) __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      const Vector difference = hn::Sub(load(x + (row * stride) + at + (v * lanes), count), pivots[v]);
      firsts[v] = hn::Add(firsts[v], difference);
      seconds[v] = hn::MulAdd(difference, difference, seconds[v]);
    }
  }
  HWY_ALIGN float first[Vectors * lanes];
  HWY_ALIGN float second[Vectors * lanes];
  PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) {
    store(firsts[v], first + (v * lanes));
    store(seconds[v], second + (v * lanes));
  }
  const auto move_to_origin = [&, to = sums](Index i) PROPFAN_INLINED {
    const double shift = x[at + i] - to.origins[at + i];
    const double total = first[i] + (static_cast<double>(rows) * shift);
    to.firsts[at + i] += total;
    to.seconds[at + i] += second[i] + (shift * (first[i] + total));
  };
  if constexpr (Vectors == 1) {
    for (Index i = 0; i < count; ++i) move_to_origin(i);
  } else {
    for_each_element(Vectors * lanes, move_to_origin);
  }
}

}  // namespace

void add_powers(const float* x, Index rows, Index columns, const PowerSums& sums) {
  for (; rows > 0; rows -= power_rows) {
    const Index taken = std::min(rows, power_rows);
    Index at = 0;
    for (; at + (4 * lanes) <= columns; at += 4 * lanes) add_columns<4>(x, taken, columns, at, lanes, sums);
    for_each_vector(columns - at, [&](Index more, Index count)
                                      PROPFAN_INLINED { add_columns<1>(x, taken, columns, at + more, count, sums); });
    x += taken * columns;
  }
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
propfan::cpu::AddPowers propfan::cpu::choose_add_powers(Index lanes) { return PROPFAN_FOR_LANES(lanes, add_powers); }
#endif
