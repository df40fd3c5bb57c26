// The arithmetic of indices and masks: the cheap operations on int64 and booleans, and the casts between them.
#include <cmath>

#include "backends/cpu/simd/targets.h"
#include "core/types.h"
#include "ir/scalar_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/integers.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

using ir::Scalar;
using Boolean = std::uint8_t;

template <class T, class Result, auto Formula>
void map_binary(const void* const* operands, void* result, Index size) {
  const auto* a = static_cast<const T*>(operands[0]);
  const auto* b = static_cast<const T*>(operands[1]);
  auto* y = static_cast<Result*>(result);
  for_each_element(size, [=](Index i) PROPFAN_INLINED { y[i] = static_cast<Result>(Formula(a[i], b[i])); });
}

template <class T, class Result, auto Formula>
void map_unary(const void* const* operands, void* result, Index size) {
  const auto* x = static_cast<const T*>(operands[0]);
  auto* y = static_cast<Result*>(result);
  for_each_element(size, [=](Index i) PROPFAN_INLINED { y[i] = static_cast<Result>(Formula(x[i])); });
}

template <class T>
void map_select(const void* const* operands, void* result, Index size) {
  const auto* conditions = static_cast<const Boolean*>(operands[0]);
  const auto* a = static_cast<const T*>(operands[1]);
  const auto* b = static_cast<const T*>(operands[2]);
  auto* y = static_cast<T*>(result);
  for_each_element(size, [=](Index i) PROPFAN_INLINED {
    const T first = a[i], second = b[i];
    y[i] = conditions[i] != 0 ? first : second;
  });
}

MapFunction find_integer_map(Scalar op, DataType type) {
  if (type == DataType::boolean) {
    if (op == Scalar::bit_and) return map_binary<Boolean, Boolean, scalar::bit_and<Boolean>>;
    if (op == Scalar::bit_or) return map_binary<Boolean, Boolean, scalar::bit_or<Boolean>>;
    if (op == Scalar::logical_not) return map_unary<Boolean, Boolean, scalar::logical_not<Boolean>>;
    return op == Scalar::select ? map_select<Boolean> : nullptr;
  }
  if (op == Scalar::add) return map_binary<Index, Index, scalar::add<Index>>;
  if (op == Scalar::sub) return map_binary<Index, Index, scalar::sub<Index>>;
  if (op == Scalar::mul) return map_binary<Index, Index, scalar::mul<Index>>;
  if (op == Scalar::min) return map_binary<Index, Index, scalar::min<Index>>;
  if (op == Scalar::max) return map_binary<Index, Index, scalar::max<Index>>;
  if (op == Scalar::equal) return map_binary<Index, Boolean, scalar::equal<Index>>;
  if (op == Scalar::less) return map_binary<Index, Boolean, scalar::less<Index>>;
  if (op == Scalar::less_equal) return map_binary<Index, Boolean, scalar::less_equal<Index>>;
  if (op == Scalar::neg) return map_unary<Index, Index, scalar::neg<Index>>;
  return op == Scalar::select ? map_select<Index> : nullptr;
}

template <class T>
HWY_INLINE T same(T x) {
  return x;
}

void truncate(const void* const* operands, void* result, Index size) {
  const auto* x = static_cast<const float*>(operands[0]);
  bool are_small = true;
  for_each_vector(size, [&](Index at, Index count) PROPFAN_INLINED {
    are_small &= hn::AllTrue(floats, hn::Lt(hn::Abs(load(x + at, count)), splat(0x1p31F)));
  });
  if (!are_small) return convert(x, DataType::float32, result, DataType::int64, size);
  for_each_element(size, [=](Index i) PROPFAN_INLINED { static_cast<Index*>(result)[i] = static_cast<int>(x[i]); });
}

MapFunction find_integer_cast(DataType from, DataType to) {
  if (from == DataType::int64 && to == DataType::int32) return map_unary<Index, std::int32_t, same<Index>>;
  if (to != DataType::int64) return nullptr;
  if (from == DataType::int32) return map_unary<std::int32_t, Index, same<std::int32_t>>;
  if (from == DataType::boolean || from == DataType::uint8) return map_unary<Boolean, Index, same<Boolean>>;
  return from == DataType::float32 ? truncate : nullptr;
}

bool wrap_indices(const Index* indices, const Index* sizes, Index* to, Index count) {
  Index faults = 0;
  for_each_element(count, [&](Index i) PROPFAN_INLINED {
    const Index index = scalar::add(indices[i], indices[i] >> 63 & sizes[i]);
    faults |= index | scalar::sub(sizes[i] - 1, index);
    to[i] = index;
  });
  return faults >= 0;
}

}  // namespace

void add_integers(Routines& routines) {
  routines.find_integer_map = find_integer_map;
  routines.find_integer_cast = find_integer_cast;
  routines.wrap_indices = wrap_indices;
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void propfan::cpu::add_integer_routines(InstructionSet set, Routines& routines) {
  PROPFAN_FOR_SET(set, add_integers)(routines);
}
#endif
