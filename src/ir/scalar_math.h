// What each scalar operation means, for the host and the GPU alike: one list, and one function for each entry.
// T is a compute type: float, double, or a 32-bit or 64-bit integer (booleans are 0 and 1).
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>  // NOLINT(modernize-deprecated-headers): it declares the global overloads that the GPU has too

#include "core/narrow_floats.h"
#endif

// X(name, operands, the types it takes, whether the result is boolean)
#define PROPFAN_SCALAR_OPS(X)        \
  X(neg, 1, numbers, false)          \
  X(abs, 1, numbers, false)          \
  X(sign, 1, numbers, false)         \
  X(relu, 1, numbers, false)         \
  X(floor, 1, floats, false)         \
  X(ceil, 1, floats, false)          \
  X(round, 1, floats, false)         \
  X(sqrt, 1, floats, false)          \
  X(rsqrt, 1, floats, false)         \
  X(exp, 1, floats, false)           \
  X(expm1, 1, floats, false)         \
  X(log, 1, floats, false)           \
  X(sin, 1, floats, false)           \
  X(cos, 1, floats, false)           \
  X(tan, 1, floats, false)           \
  X(asin, 1, floats, false)          \
  X(acos, 1, floats, false)          \
  X(atan, 1, floats, false)          \
  X(sinh, 1, floats, false)          \
  X(cosh, 1, floats, false)          \
  X(tanh, 1, floats, false)          \
  X(asinh, 1, floats, false)         \
  X(acosh, 1, floats, false)         \
  X(atanh, 1, floats, false)         \
  X(erf, 1, floats, false)           \
  X(sigmoid, 1, floats, false)       \
  X(softplus, 1, floats, false)      \
  X(relu6, 1, floats, false)         \
  X(gelu, 1, floats, false)          \
  X(gelu_tanh, 1, floats, false)     \
  X(silu, 1, floats, false)          \
  X(hard_swish, 1, floats, false)    \
  X(is_nan, 1, floats, true)         \
  X(logical_not, 1, booleans, true)  \
  X(bit_not, 1, integers, false)     \
  X(add, 2, numbers, false)          \
  X(sub, 2, numbers, false)          \
  X(mul, 2, numbers, false)          \
  X(div, 2, numbers, false)          \
  X(mod, 2, numbers, false)          \
  X(fmod, 2, numbers, false)         \
  X(pow, 2, numbers, false)          \
  X(min, 2, ordered, false)          \
  X(max, 2, ordered, false)          \
  X(bit_and, 2, bits, false)         \
  X(bit_or, 2, bits, false)          \
  X(bit_xor, 2, bits, false)         \
  X(shift_left, 2, integers, false)  \
  X(shift_right, 2, integers, false) \
  X(equal, 2, anything, true)        \
  X(less, 2, ordered, true)          \
  X(less_equal, 2, ordered, true)

namespace propfan::scalar {

template <class T>
constexpr bool is_real = T(0.5) != T(0);
template <class T>
constexpr bool has_sign = T(-1) < T(0);
/// Integer arithmetic goes through this type, in which overflow wraps.
using Wrapping = unsigned long long;

#define PROPFAN_UNARY(name, formula) \
  template <class T>                 \
  PROPFAN_SHARED auto name(T x) {    \
    return formula;                  \
  }
#define PROPFAN_BINARY(name, formula)  \
  template <class T>                   \
  PROPFAN_SHARED auto name(T a, T b) { \
    return formula;                    \
  }
// NOLINTBEGIN(bugprone-macro-parentheses): `symbol` is an operator
#define PROPFAN_WRAPPING(name, symbol)                                                 \
  template <class T>                                                                   \
  PROPFAN_SHARED T name(T a, T b) {                                                    \
    if constexpr (is_real<T>) {                                                        \
      return a symbol b;                                                               \
    } else {                                                                           \
      return static_cast<T>(static_cast<Wrapping>(a) symbol static_cast<Wrapping>(b)); \
    }                                                                                  \
  }
// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses, misc-redundant-expression): x != x tests for NaN
PROPFAN_WRAPPING(add, +)
PROPFAN_WRAPPING(sub, -)
PROPFAN_WRAPPING(mul, *)
PROPFAN_UNARY(neg, is_real<T> ? T(-1) * x : sub(T(0), x))
PROPFAN_UNARY(abs, x <= T(0) ? sub(T(0), x) : x)
PROPFAN_UNARY(sign, x > T(0) ? T(1) : x < T(0) ? T(-1) : x)
PROPFAN_UNARY(relu, x < T(0) ? T(0) : x)
PROPFAN_UNARY(floor, ::floor(x))
PROPFAN_UNARY(ceil, ::ceil(x))
PROPFAN_UNARY(round, ::rint(x))
PROPFAN_UNARY(sqrt, ::sqrt(x))
PROPFAN_UNARY(rsqrt, T(1) / ::sqrt(x))
PROPFAN_UNARY(exp, ::exp(x))
PROPFAN_UNARY(expm1, ::expm1(x))
PROPFAN_UNARY(log, ::log(x))
PROPFAN_UNARY(sin, ::sin(x))
PROPFAN_UNARY(cos, ::cos(x))
PROPFAN_UNARY(tan, ::tan(x))
PROPFAN_UNARY(asin, ::asin(x))
PROPFAN_UNARY(acos, ::acos(x))
PROPFAN_UNARY(atan, ::atan(x))
PROPFAN_UNARY(sinh, ::sinh(x))
PROPFAN_UNARY(cosh, ::cosh(x))
PROPFAN_UNARY(tanh, ::tanh(x))
PROPFAN_UNARY(asinh, ::asinh(x))
PROPFAN_UNARY(acosh, ::acosh(x))
PROPFAN_UNARY(atanh, ::atanh(x))
PROPFAN_UNARY(erf, ::erf(x))
PROPFAN_UNARY(sigmoid, T(1) / (T(1) + ::exp(-x)))
PROPFAN_UNARY(softplus, relu(x) + ::log1p(::exp(-abs(x))))
PROPFAN_UNARY(relu6, x < T(0) ? T(0) : x > T(6) ? T(6) : x)
PROPFAN_UNARY(gelu, T(0.5) * x * (T(1) + ::erf(x * T(0.7071067811865476))))
PROPFAN_UNARY(gelu_tanh, x * sigmoid(T(1.5957691216057308) * (x + T(0.044715) * x * x * x)))
PROPFAN_UNARY(silu, x * sigmoid(x))
PROPFAN_UNARY(hard_swish, x * relu6(x + T(3)) * T(1.0 / 6))
PROPFAN_UNARY(is_nan, x != x)
PROPFAN_UNARY(logical_not, x == T(0))
PROPFAN_UNARY(bit_not, T(~x))
PROPFAN_BINARY(min, a < b || a != a ? a : b)
PROPFAN_BINARY(max, a > b || a != a ? a : b)
PROPFAN_BINARY(bit_and, T(a & b))
PROPFAN_BINARY(bit_or, T(a | b))
PROPFAN_BINARY(bit_xor, T(a ^ b))
PROPFAN_BINARY(shift_left, static_cast<Wrapping>(b) < 8 * sizeof(T) ? T(static_cast<Wrapping>(a) << b) : T(0))
PROPFAN_BINARY(shift_right, static_cast<Wrapping>(b) < 8 * sizeof(T) ? T(a >> b) : T(a < T(0) ? -1 : 0))
PROPFAN_BINARY(equal, a == b)
PROPFAN_BINARY(less, a < b)
PROPFAN_BINARY(less_equal, a <= b)
// NOLINTEND(bugprone-macro-parentheses, misc-redundant-expression)
// clang-format on

#undef PROPFAN_UNARY
#undef PROPFAN_BINARY
#undef PROPFAN_WRAPPING

/// Integers truncate, and give 0 for a divisor of 0.
template <class T>
PROPFAN_SHARED T div(T a, T b) {
  if constexpr (!is_real<T>) {
    if (b == T(0)) return T(0);
    if (has_sign<T> && b == T(-1)) return sub(T(0), a);
  }
  return a / b;
}

/// The remainder with the dividend's sign.
template <class T>
PROPFAN_SHARED T fmod(T a, T b) {
  if constexpr (is_real<T>) {
    return ::fmod(a, b);
  } else {
    return b == T(0) || (has_sign<T> && b == T(-1)) ? T(0) : a % b;
  }
}

/// The remainder with the divisor's sign.
template <class T>
PROPFAN_SHARED T mod(T a, T b) {
  const T rest = fmod(a, b);
  return rest != T(0) && (rest < T(0)) != (b < T(0)) ? rest + b : rest;
}

template <class T>
PROPFAN_SHARED T pow(T a, T b) {
  if constexpr (is_real<T>) {
    return ::pow(a, b);
  } else {
    if (b < T(0)) return abs(a) != T(1) ? T(0) : (b & 1) != 0 ? a : T(1);
    T result = 1;
    for (; b != T(0); b >>= 1, a = mul(a, a)) {
      if ((b & 1) != 0) result = mul(result, a);
    }
    return result;
  }
}

/// SplitMix64's finaliser.
PROPFAN_SHARED Wrapping mix(Wrapping bits) {
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31U);
}

/// Element `index` of the draw that `key` names: uniform in [0, 1), or standard normal.
PROPFAN_SHARED float random(Wrapping key, Wrapping index, bool normal) {
  const Wrapping bits = mix(mix(key) + (index + 1) * 0x9e3779b97f4a7c15ULL);
  const float first = static_cast<float>(bits >> 40U) / 16777216.0F;
  if (!normal) return first;
  const float second = static_cast<float>(bits & 0xffffffU) / 16777216.0F;
  return ::sqrt(-2.0F * ::log(1.0F - first)) * ::cos(6.2831853F * second);
}

}  // namespace propfan::scalar
