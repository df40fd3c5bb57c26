// Functions of vectors of floats. The polynomials are minimax fits, good to about 2e-7; NaN always gives NaN.
// Highway includes this file once for each instruction set.
#if defined(PROPFAN_CPU_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PROPFAN_CPU_MATH_INL_H
#undef PROPFAN_CPU_MATH_INL_H
#else
#define PROPFAN_CPU_MATH_INL_H
#endif

#include <hwy/highway.h>

#include "backends/cpu/simd/routines.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats floats;
constexpr Index lanes = hn::MaxLanes(floats);

HWY_INLINE Vector splat(float number) { return hn::Set(floats, number); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(floats, from); }
HWY_INLINE void store(Vector x, float* to) { hn::StoreU(x, floats, to); }

/// The first `count` lanes; the others are 0.
HWY_INLINE Vector load(const float* from, Index count) {
  return count == lanes ? load(from) : hn::LoadN(floats, from, static_cast<std::size_t>(count));
}
HWY_INLINE void store(Vector x, float* to, Index count) {
  count == lanes ? store(x, to) : hn::StoreN(x, floats, to, static_cast<std::size_t>(count));
}

/// The lowest byte of each of the first `count` lanes.
HWY_INLINE void store_low_bytes(hn::Vec<hn::RebindToSigned<Floats>> x, std::uint8_t* to, Index count) {
  const hn::Rebind<std::uint8_t, Floats> bytes;
#if HWY_TARGET == HWY_AVX2
  // Highway's way has one more shuffle, and a slow one across the halves.
  const __m256i firsts = _mm256_shuffle_epi8(x.raw, _mm256_set1_epi32(0x0C080400));
  const hn::Vec<decltype(bytes)> low{
      _mm_blend_epi32(_mm256_castsi256_si128(firsts), _mm256_extracti128_si256(firsts, 1), 2)};
#else
  const auto low = hn::TruncateTo(bytes, hn::BitCast(hn::RebindToUnsigned<Floats>(), x));
#endif
  count == lanes ? hn::StoreU(low, bytes, to) : hn::StoreN(low, bytes, to, static_cast<std::size_t>(count));
}

/// Calls `body(start, count)` for each vector of `size` numbers; only the last can be short.
template <class Body>
HWY_INLINE void for_each_vector(Index size, const Body& body) {
  Index start = 0;
  for (; start + lanes <= size; start += lanes) body(start, lanes);
  if (start < size) body(start, size - start);
}

/// Where the vector for channels from `channel` on starts: the last overlaps the one before, and computes it again.
HWY_INLINE Index whole_vector(Index channel, Index channels) {
  return channel + lanes <= channels ? channel : channels - lanes;
}

/// Calls `body(index)` for each, in loops that the compiler vectorises. No call may read what another one writes.
template <class Body>
HWY_INLINE void for_each_element(Index size, const Body& body) {
  constexpr Index lot = 4 * lanes;  // a vector of bytes
  Index start = 0;
  for (; start + lot <= size; start += lot) {
#if HWY_COMPILER_GCC_ACTUAL
#pragma GCC ivdep
#endif
    for (Index i = 0; i < lot; ++i) body(start + i);
  }
  for (; start < size; ++start) body(start);
}

// x86 returns the second operand if either is NaN.
HWY_INLINE Vector at_least(Vector x, float low) {
  return HWY_ARCH_X86 ? hn::Max(splat(low), x) : hn::IfThenElse(hn::Lt(x, splat(low)), splat(low), x);
}
HWY_INLINE Vector at_most(Vector x, float high) {
  return HWY_ARCH_X86 ? hn::Min(splat(high), x) : hn::IfThenElse(hn::Gt(x, splat(high)), splat(high), x);
}

HWY_INLINE Vector min(Vector a, Vector b) { return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b); }
HWY_INLINE Vector max(Vector a, Vector b) { return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b); }

/// Coefficients from the highest power down.
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, float first, Rest... rest) {
  Vector sum = splat(first);
  ((sum = hn::MulAdd(sum, x, splat(rest))), ...);
  return sum;
}

/// Adding this to a small number leaves it, rounded, in the low bits.
constexpr float rounder = 12582912.0F;

/// 2^(n - 127), where `rounded` is n + rounder and n is in [0, 255]; the ends give 0 and infinity.
HWY_INLINE Vector with_exponent(Vector rounded) {
  return hn::BitCast(floats, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), rounded)));
}

/// Results below 2e-38 are 0.
HWY_INLINE Vector normal_exp(Vector x) {
  x = at_most(at_least(x, -87.5F), 88.8F);
  // The power of two is halved and the polynomial doubled, which reaches the largest floats.
  const Vector rounded = hn::MulAdd(x, splat(1.44269504F), splat(rounder + 126));
  const Vector whole = hn::Sub(rounded, splat(rounder + 126));
  const Vector rest = hn::MulAdd(whole, splat(2.12194440e-4F), hn::MulAdd(whole, splat(-0.693359375F), x));
  return hn::Mul(with_exponent(rounded), polynomial(rest, 2 * 0.00138436537F, 2 * 0.0083741555F, 2 * 0.0416680016F,
                                                    2 * 0.166664317F, 2 * 0.49999994F, 2.0F, 2.0F));
}

/// With denormal results, unless the thread flushes them.
HWY_INLINE Vector exp(Vector x) {
  const auto is_low = hn::Lt(x, splat(-80));
  if (hn::AllFalse(floats, is_low)) return normal_exp(x);
  const Vector raised = normal_exp(hn::IfThenElse(is_low, hn::Add(x, splat(17)), x));
  return hn::Mul(raised, hn::IfThenElse(is_low, splat(4.13993772e-8F), splat(1)));  // exp(-17)
}

/// 2^x for x in [-0.5, 0.5].
HWY_INLINE Vector exp2_near_zero(Vector x) {
  return polynomial(x, 0.00132647273F, 0.00967151299F, 0.0555073358F, 0.240222424F, 0.693147004F, 1.0F);
}

/// The probability that a standard normal number exceeds x, for x in [0, 10.5].
HWY_INLINE Vector normal_tail(Vector x) {
  const Vector power = polynomial(x, -1.10596579e-06F, 1.90861465e-05F, -9.42989209e-05F, -0.000342412823F,
                                  0.00730392663F, -0.0526393577F, -0.459169835F, -1.1511085F, -1.0F);
  const Vector rounded = hn::Add(power, splat(rounder + 127));
  return hn::Mul(with_exponent(rounded), exp2_near_zero(hn::Sub(power, hn::Sub(rounded, splat(rounder + 127)))));
}

HWY_INLINE Vector erf(Vector x) {
  const Vector size = hn::Abs(x);
  const Vector small =
      hn::Mul(x, polynomial(hn::Mul(x, x), 0.00416707667F, -0.026369581F, 0.112740658F, -0.376119673F, 1.12837911F));
  const Vector tail = normal_tail(at_most(hn::Mul(size, splat(1.41421356F)), 10.5F));
  return hn::IfThenElse(hn::Gt(size, splat(0.75F)), hn::CopySignToAbs(hn::MulAdd(tail, splat(-2), splat(1)), x), small);
}

HWY_INLINE Vector tanh(Vector x) {
  const Vector size = hn::Abs(x);
  const Vector square = hn::Mul(x, x);
  const Vector small =
      hn::Mul(x, polynomial(square, -0.00590586802F, 0.020805385F, -0.0537866838F, 0.133319587F, -0.333332986F, 1.0F));
  const Vector large = hn::Sub(splat(1), hn::Div(splat(2), hn::Add(normal_exp(hn::Add(size, size)), splat(1))));
  return hn::IfThenElse(hn::Gt(size, splat(0.6F)), hn::CopySignToAbs(large, x), small);
}

/// x * sigmoid(gate). At the limits of the gate, the power of two is infinity and 0.
HWY_INLINE Vector gated(Vector x, Vector gate) {
  if (!HWY_NATIVE_FMA)
    return hn::Div(x, hn::Add(splat(1), normal_exp(hn::Neg(gate))));  // the short way needs exact products
  gate = at_most(at_least(gate, -88.7F), 88.0F);
  const Vector rounded = hn::MulAdd(gate, splat(-1.44269502F), splat(rounder + 127));
  const Vector rest = hn::MulAdd(gate, splat(-1.44269502F), hn::Sub(splat(rounder + 127), rounded));
  const Vector fraction = exp2_near_zero(hn::MulAdd(gate, splat(-1.925963e-8F), rest));
  return hn::Div(x, hn::MulAdd(with_exponent(rounded), fraction, splat(1)));
}

HWY_INLINE Vector relu(Vector x) { return at_least(x, 0); }
HWY_INLINE Vector relu6(Vector x) { return at_most(relu(x), 6); }
HWY_INLINE Vector sigmoid(Vector x) { return gated(splat(1), x); }
HWY_INLINE Vector silu(Vector x) { return gated(x, x); }
HWY_INLINE Vector hard_swish(Vector x) { return hn::Mul(hn::Mul(x, relu6(hn::Add(x, splat(3)))), splat(1.0F / 6)); }

HWY_INLINE Vector gelu(Vector x) {
  const Vector size = at_most(hn::Abs(x), 10.5F);
  return hn::NegMulAdd(size, normal_tail(size), relu(x));
}

HWY_INLINE Vector gelu_tanh(Vector x) {
  return gated(x, hn::Mul(x, polynomial(hn::Mul(x, x), 1.59576912F * 0.044715F, 1.59576912F)));
}

HWY_INLINE Vector clamped(Vector x, Activation::Clamp clamp) {
  return clamp == Activation::Clamp::none ? x : clamp == Activation::Clamp::relu ? relu(x) : relu6(x);
}

/// The same without a branch, for unrolled code.
struct Limits {
  HWY_INLINE explicit Limits(Activation::Clamp kind)
      : low(kind == Activation::Clamp::none ? -__builtin_inff() : 0),
        high(kind == Activation::Clamp::relu6 ? 6 : __builtin_inff()) {}

  [[nodiscard]] HWY_INLINE Vector clamp(Vector x) const { return at_most(at_least(x, low), high); }

  float low;
  float high;
};

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
