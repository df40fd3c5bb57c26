// Loops along one axis of float32, int32 or int64: totals, running totals, and the places of extremes.
#include <algorithm>

#include "backends/cpu/simd/targets.h"
#include "ir/scalar_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/axes.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

using ir::Scalar;

/// Floats are combined as doubles.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, float>, double, T>;

template <class T, auto Combine, bool Running>
void combine_columns(const T* x, T* y, Index length, Index stride, Index columns) {
  Wide<T> totals[most_axis_columns];
  std::copy_n(x, columns, totals);
  if (Running) std::copy_n(x, columns, y);
  for (Index row = 1; row < length; ++row) {
    for_each_element(columns, [&](Index i) PROPFAN_INLINED {
      totals[i] = Combine(totals[i], x[row * stride + i]);
      if constexpr (Running) y[row * stride + i] = static_cast<T>(totals[i]);
    });
  }
  if (!Running) std::copy_n(totals, columns, y);
}

template <class T, auto Combine>
void total(const void* from, void* to, Index length, Index stride, Index columns) {
  const auto* x = static_cast<const T*>(from);
  if (stride > 1) return combine_columns<T, Combine, false>(x, static_cast<T*>(to), length, stride, columns);
  constexpr Index chains = 32;
  Wide<T> result = x[0];
  Index at = 1;
  if (length >= 2 * chains) {
    Wide<T> totals[chains];
    std::copy_n(x + at, chains, totals);
    for (at += chains; at + chains <= length; at += chains) {
      for (Index i = 0; i < chains; ++i) totals[i] = Combine(totals[i], x[at + i]);
    }
    for (const Wide<T> part : totals) result = Combine(result, part);
  }
  for (; at < length; ++at) result = Combine(result, x[at]);
  *static_cast<T*>(to) = static_cast<T>(result);
}

template <class T, auto Combine>
void running_total(const void* from, void* to, Index length, Index stride, Index columns) {
  const auto* x = static_cast<const T*>(from);
  auto* y = static_cast<T*>(to);
  if (stride > 1) return combine_columns<T, Combine, true>(x, y, length, stride, columns);
  Wide<T> result = y[0] = x[0];
  for (Index at = 1; at < length; ++at) y[at] = static_cast<T>(result = Combine(result, x[at]));
}

template <class Tag>
HWY_INLINE hn::Mask<Tag> find_nans(Tag tag, hn::Vec<Tag> x) {
  if constexpr (std::is_same_v<hn::TFromD<Tag>, float>) return hn::IsNaN(x);
  return hn::MaskFalse(tag);
}

/// One sweep finds the extreme, and a second one its place.
template <class T, bool Max>
Index place_in_row(const T* x, Index length, bool last) {
  const hn::ScalableTag<T> tag;
  constexpr Index step = hn::MaxLanes(tag);
  const auto first = hn::Set(tag, x[0]);
  auto best = first;
  auto nans = hn::MaskFalse(tag);
  for (Index at = 0; at < length; at += step) {
    const auto next = at + step <= length ? hn::LoadU(tag, x + at) : hn::LoadNOr(first, tag, x + at, length - at);
    best = Max ? hn::Max(best, next) : hn::Min(best, next);
    nans = hn::Or(nans, find_nans(tag, next));
  }
  best = Max ? hn::MaxOfLanes(tag, best) : hn::MinOfLanes(tag, best);
  const bool has_nan = !hn::AllFalse(tag, nans);
  for (Index at = last ? (length - 1) / step * step : 0;; at += last ? -step : step) {
    const Index count = std::min(step, length - at);
    const auto next = count == step ? hn::LoadU(tag, x + at) : hn::LoadN(tag, x + at, count);
    const auto found = hn::And(has_nan ? find_nans(tag, next) : hn::Eq(next, best), hn::FirstN(tag, count));
    if (hn::AllFalse(tag, found)) continue;
    return at + static_cast<Index>(last ? hn::FindKnownLastTrue(tag, found) : hn::FindKnownFirstTrue(tag, found));
  }
}

template <class T, bool Max, bool Last>
void place_of_extreme(const void* from, void* to, Index length, Index stride, Index columns) {
  const auto* x = static_cast<const T*>(from);
  auto* places = static_cast<Index*>(to);
  if (stride == 1) {
    *places = place_in_row<T, Max>(x, length, Last);
    return;
  }
  const hn::ScalableTag<T> tag;
  const hn::RebindToSigned<decltype(tag)> row_tag;
  using Row = hn::TFromD<decltype(row_tag)>;
  constexpr Index step = hn::MaxLanes(tag);
  T best[most_axis_columns]{};
  Row rows[most_axis_columns]{};
  // Backwards for the last place, so that a later visit always has to be strictly better.
  for (Index visit = 0; visit < length; ++visit) {
    const Index row = Last ? length - 1 - visit : visit;
    for (Index at = 0; at < columns; at += step) {
      const T* numbers = x + row * stride + at;
      const auto next = at + step <= columns ? hn::LoadU(tag, numbers) : hn::LoadN(tag, numbers, columns - at);
      const auto old = hn::LoadU(tag, best + at);
      auto wins =
          hn::Or(Max ? hn::Gt(next, old) : hn::Lt(next, old), hn::AndNot(find_nans(tag, old), find_nans(tag, next)));
      if (visit == 0) wins = hn::FirstN(tag, step);
      hn::StoreU(hn::IfThenElse(wins, next, old), tag, best + at);
      hn::StoreU(hn::IfThenElse(hn::RebindMask(row_tag, wins), hn::Set(row_tag, static_cast<Row>(row)),
                                hn::LoadU(row_tag, rows + at)),
                 row_tag, rows + at);
    }
  }
  std::copy_n(rows, columns, places);
}

template <class T>
AxisFunction find_typed(AxisWork work, Scalar op) {
  using W = Wide<T>;
  const bool is_max = op == Scalar::max;
  if (work == AxisWork::first_place)
    return is_max ? place_of_extreme<T, true, false> : place_of_extreme<T, false, false>;
  if (work == AxisWork::last_place) return is_max ? place_of_extreme<T, true, true> : place_of_extreme<T, false, true>;
  if (work == AxisWork::running_total) {
    return op == Scalar::add ? running_total<T, scalar::add<W>> : running_total<T, scalar::mul<W>>;
  }
  if (op == Scalar::mul) return total<T, scalar::mul<W>>;
  if constexpr (std::is_integral_v<T>) {
    return op == Scalar::add ? total<T, scalar::add<W>> : is_max ? total<T, scalar::max<W>> : total<T, scalar::min<W>>;
  }
  return nullptr;
}

AxisFunction find_axis_function(AxisWork work, Scalar op, DataType type) {
  if (type == DataType::float32) return find_typed<float>(work, op);
  if (type == DataType::int32) return find_typed<std::int32_t>(work, op);
  return type == DataType::int64 ? find_typed<std::int64_t>(work, op) : nullptr;
}

Index skip_beaten(const float* x, Index count, float bound, bool descending) {
  Index at = 0;
  for (; at + lanes <= count; at += lanes) {
    const Vector next = load(x + at);
    const auto stands = hn::Not(descending ? hn::Le(next, splat(bound)) : hn::Ge(next, splat(bound)));
    if (!hn::AllFalse(floats, stands)) return at + static_cast<Index>(hn::FindKnownFirstTrue(floats, stands));
  }
  return at;
}

std::array<Index, 2> trim(const float* x, Index count, float low) {
  Index begin = skip_beaten(x, count, low, true);
  while (begin < count && x[begin] <= low) ++begin;
  Index end = count;
  while (end - lanes >= begin && hn::AllTrue(floats, hn::Le(load(x + end - lanes), splat(low)))) end -= lanes;
  while (end > begin && x[end - 1] <= low) --end;
  return {begin, end};
}

}  // namespace

void add_axes(Routines& routines) {
  routines.find_axis_function = find_axis_function;
  routines.skip_beaten = skip_beaten;
  routines.trim = trim;
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void propfan::cpu::add_axis_routines(InstructionSet set, Routines& routines) {
  PROPFAN_FOR_SET(set, add_axes)(routines);
}
#endif
