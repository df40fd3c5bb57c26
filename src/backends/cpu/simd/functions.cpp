// The rarer functions of floats, from Highway's library. Outside the range in which that is accurate, the C
// library computes the element.
#include <cfloat>

#include "backends/cpu/simd/targets.h"
#include "ir/scalar_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/functions.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

// After foreach_target.h, as every header that Highway compiles for each instruction set.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

using ir::Scalar;

struct Log {
  static constexpr float low = FLT_MIN, high = FLT_MAX;
  static HWY_INLINE Vector fast(Vector x) { return hn::Log(floats, x); }
  static float slow(float x) { return scalar::log(x); }
};

/// Without fused products, a multiple of pi is not taken off exactly enough near the zeros.
constexpr float largest_angle = HWY_NATIVE_FMA ? 30000 : 1;

struct Sin {
  static constexpr float low = -largest_angle, high = largest_angle;
  static HWY_INLINE Vector fast(Vector x) { return hn::Sin(floats, x); }
  static float slow(float x) { return scalar::sin(x); }
};

struct Cos {
  static constexpr float low = -largest_angle, high = largest_angle;
  static HWY_INLINE Vector fast(Vector x) { return hn::Cos(floats, x); }
  static float slow(float x) { return scalar::cos(x); }
};

struct Expm1 {
  static constexpr float low = -80, high = 80;
  static HWY_INLINE Vector fast(Vector x) { return hn::CopySign(hn::Expm1(floats, x), x); }
  static float slow(float x) { return scalar::expm1(x); }
};

struct Softplus {
  static constexpr float low = -80, high = FLT_MAX;
  static HWY_INLINE Vector fast(Vector x) {
    return hn::Add(relu(x), hn::Log1p(floats, normal_exp(hn::Neg(hn::Abs(x)))));
  }
  static float slow(float x) { return scalar::softplus(x); }
};

template <class Function>
void map_function(const void* const* operands, void* result, Index size) {
  const auto* from = static_cast<const float*>(operands[0]);
  auto* to = static_cast<float*>(result);
  for (Index at = 0; at < size; at += lanes) {
    const Index count = std::min(lanes, size - at);
    const Vector x = load(from + at, count);
    const auto is_inside = hn::And(hn::Ge(x, splat(Function::low)), hn::Le(x, splat(Function::high)));
    store(Function::fast(hn::IfThenElse(is_inside, x, splat(1))), to + at, count);
    if (hn::AllTrue(floats, is_inside)) continue;
    HWY_ALIGN float given[lanes];
    store(x, given);
    for (Index i = 0; i < count; ++i) {
      if (!(given[i] >= Function::low && given[i] <= Function::high)) to[at + i] = Function::slow(given[i]);
    }
  }
}

MapFunction find_function(Scalar op) {
  if (op == Scalar::log) return map_function<Log>;
  if (op == Scalar::sin) return map_function<Sin>;
  if (op == Scalar::cos) return map_function<Cos>;
  if (op == Scalar::expm1) return map_function<Expm1>;
  return op == Scalar::softplus ? map_function<Softplus> : nullptr;
}

}  // namespace

void add_functions(Routines& routines) { routines.find_function = find_function; }

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void propfan::cpu::add_function_routines(InstructionSet set, Routines& routines) {
  PROPFAN_FOR_SET(set, add_functions)(routines);
}
#endif
