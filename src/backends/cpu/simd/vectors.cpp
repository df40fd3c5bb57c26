// Loops over runs of floats: element-wise operations, conversions, normalisation, softmax and reductions.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/simd/targets.h"
#include "ir/scalar_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/vectors.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

using ir::Scalar;
using Unary = Vector (*)(Vector);
using Binary = Vector (*)(Vector, Vector);

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr hn::Rebind<std::uint8_t, Floats> bytes;
constexpr hn::RebindToSigned<Floats> integers;

HWY_INLINE Vector neg(Vector x) { return hn::Neg(x); }
HWY_INLINE Vector abs(Vector x) { return hn::Abs(x); }
HWY_INLINE Vector floor(Vector x) { return hn::Floor(x); }
HWY_INLINE Vector ceil(Vector x) { return hn::Ceil(x); }
HWY_INLINE Vector round(Vector x) { return hn::Round(x); }
HWY_INLINE Vector sqrt(Vector x) { return hn::Sqrt(x); }
HWY_INLINE Vector rsqrt(Vector x) { return hn::Div(splat(1), hn::Sqrt(x)); }
HWY_INLINE Vector add(Vector a, Vector b) { return hn::Add(a, b); }
HWY_INLINE Vector sub(Vector a, Vector b) { return hn::Sub(a, b); }
HWY_INLINE Vector mul(Vector a, Vector b) { return hn::Mul(a, b); }
HWY_INLINE Vector div(Vector a, Vector b) { return hn::Div(a, b); }

template <class T = float>
HWY_INLINE const T* operand(const void* const* operands, int index) {
  return static_cast<const T*>(operands[index]);
}

/// As `for_each_vector`, for bodies so short that the loop around them would cost as much.
template <class Body>
HWY_INLINE void for_each_unrolled(Index size, const Body& body) {
  Index at = 0;
  for (; at + 4 * lanes <= size; at += 4 * lanes) {
    PROPFAN_UNROLLED for (Index v = 0; v < 4; ++v) body(at + v * lanes, lanes);
  }
  for (; at < size; at += lanes) body(at, std::min(lanes, size - at));
}

template <Unary Function>
void map_unary(const void* const* operands, void* result, Index size) {
  const float* x = operand(operands, 0);
  auto* y = static_cast<float*>(result);
  for_each_unrolled(
      size, [=](Index at, Index count) PROPFAN_INLINED { store(Function(load(x + at, count)), y + at, count); });
}

template <Binary Function>
void map_binary(const void* const* operands, void* result, Index size) {
  const float* a = operand(operands, 0);
  const float* b = operand(operands, 1);
  auto* y = static_cast<float*>(result);
  for_each_unrolled(size, [=](Index at, Index count)
                              HWY_ATTR { store(Function(load(a + at, count), load(b + at, count)), y + at, count); });
}

template <Scalar Op>
void map_compare(const void* const* operands, void* result, Index size) {
  const float* left = operand(operands, 0);
  const float* right = operand(operands, Op == Scalar::is_nan ? 0 : 1);
  for_each_element(size, [=, y = static_cast<std::uint8_t*>(result)](Index at) PROPFAN_INLINED {
    const float a = left[at];
    const float b = right[at];
    y[at] = Op == Scalar::less ? a < b : Op == Scalar::less_equal ? a <= b : Op == Scalar::equal ? a == b : a != b;
  });
}

void map_select(const void* const* operands, void* result, Index size) {
  const auto* conditions = operand<std::uint8_t>(operands, 0);
  const float* a = operand(operands, 1);
  const float* b = operand(operands, 2);
  auto* y = static_cast<float*>(result);
  for_each_unrolled(size, [=](Index at, Index count) PROPFAN_INLINED {
    const auto codes = count == lanes ? hn::LoadU(bytes, conditions + at) : hn::LoadN(bytes, conditions + at, count);
    const auto fails = hn::Eq(hn::PromoteTo(integers, codes), hn::Zero(integers));
    store(hn::IfThenElse(hn::RebindMask(floats, fails), load(b + at, count), load(a + at, count)), y + at, count);
  });
}

template <Unary Function>
void activate(float* data, Index rows, Index columns, Index stride) {
  const Index pairs_end = columns / (2 * lanes) * (2 * lanes);
  // One loop for all rows, since a tile's are so short that setting up the constants for each would cost as much.
  Index column = 0;
  float* line = data;
  for (Index left = rows * pairs_end; left > 0; left -= 2 * lanes) {
    const Vector first = Function(load(line + column));
    const Vector second = Function(load(line + column + lanes));
    store(first, line + column);
    store(second, line + column + lanes);
    if ((column += 2 * lanes) == pairs_end) column = 0, line += stride;
  }
  for (Index at = pairs_end; at < columns; at += lanes) {
    const Index count = std::min(lanes, columns - at);
    for (Index row = 0; row < rows; ++row) {
      float* rest = data + (row * stride) + at;
      store(Function(load(rest, count)), rest, count);
    }
  }
}

#ifndef PROPFAN_ACTIVATIONS
#define PROPFAN_ACTIVATIONS(X) X(exp) X(erf) X(tanh) X(sigmoid) X(gelu) X(gelu_tanh) X(silu) X(hard_swish)
#define PROPFAN_OTHER_UNARY(X) X(neg) X(abs) X(relu) X(relu6) X(floor) X(ceil) X(round) X(sqrt) X(rsqrt)
#define PROPFAN_BINARY_OPS(X) X(add) X(sub) X(mul) X(div) X(min) X(max)
#define PROPFAN_COMPARISONS(X) X(is_nan) X(equal) X(less) X(less_equal)
#define PROPFAN_OFFER(name, function) \
  if (op == Scalar::name) return function;
#define PROPFAN_OFFER_ACTIVATION(name) PROPFAN_OFFER(name, activate<name>)
#define PROPFAN_OFFER_UNARY(name) PROPFAN_OFFER(name, map_unary<name>)
#define PROPFAN_OFFER_BINARY(name) PROPFAN_OFFER(name, map_binary<name>)
#define PROPFAN_OFFER_COMPARISON(name) PROPFAN_OFFER(name, map_compare<Scalar::name>)
#endif

MapFunction find_map(Scalar op) {
  PROPFAN_ACTIVATIONS(PROPFAN_OFFER_UNARY)
  PROPFAN_OTHER_UNARY(PROPFAN_OFFER_UNARY)
  PROPFAN_BINARY_OPS(PROPFAN_OFFER_BINARY)
  PROPFAN_COMPARISONS(PROPFAN_OFFER_COMPARISON)
  return op == Scalar::select ? map_select : nullptr;
}

ActivationFunction find_activation(Scalar op) {
  PROPFAN_ACTIVATIONS(PROPFAN_OFFER_ACTIVATION)
  return nullptr;
}

template <class T>
void widen(const void* const* operands, void* result, Index size) {
  const T* x = operand<T>(operands, 0);
  auto* y = static_cast<float*>(result);
  for_each_unrolled(size, [=](Index at, Index count) PROPFAN_INLINED {
    const hn::Rebind<T, Floats> source;
    const auto narrow = count == lanes ? hn::LoadU(source, x + at) : hn::LoadN(source, x + at, count);
    if constexpr (sizeof(T) == 1) {
      store(hn::ConvertTo(floats, hn::PromoteTo(integers, narrow)), y + at, count);
    } else if constexpr (sizeof(T) == 4) {
      store(hn::ConvertTo(floats, narrow), y + at, count);
    } else {
      store(hn::PromoteTo(floats, narrow), y + at, count);
    }
  });
}

template <class T>
void narrow_to(const void* const* operands, void* result, Index size) {
  const float* x = operand(operands, 0);
  const hn::Rebind<T, Floats> halves;
  for_each_vector(size, [=](Index at, Index count) PROPFAN_INLINED {
    hn::StoreN(hn::DemoteTo(halves, load(x + at, count)), halves, static_cast<T*>(result) + at, count);
  });
}

/// Of floats that an int32 holds. NaN gives 0.
HWY_INLINE void store_as_bytes(Vector x, std::uint8_t* to, Index count) {
  store_low_bytes(hn::ConvertInRangeTo(integers, x), to, count);
}

/// As `convert` does: through int64, which saturates, and then wrapping. From 2^31 on, a float's low byte is 0.
void narrow_to_byte(const void* const* operands, void* result, Index size) {
  const float* from = operand(operands, 0);
  for_each_unrolled(size, [=](Index at, Index count) PROPFAN_INLINED {
    const Vector x = load(from + at, count);
    const Vector small = hn::IfThenElse(hn::Lt(hn::Abs(x), splat(0x1p31F)), x,
                                        hn::IfThenElseZero(hn::Ge(x, splat(0x1p63F)), splat(255)));
    store_as_bytes(small, static_cast<std::uint8_t*>(result) + at, count);
  });
}

template <class T>
HWY_INLINE Vector load_codes(const T* from, Index count) {
  const hn::Rebind<T, Floats> source;
  const auto codes = count == lanes ? hn::LoadU(source, from) : hn::LoadN(source, from, count);
  return hn::ConvertTo(floats, hn::PromoteTo(integers, codes));
}

template <class T>
void decode(const void* const* operands, void* result, Index size) {
  const T* x = operand<T>(operands, 0);
  const Vector shift = splat(operand(operands, 1)[0]);
  const Vector factor = splat(operand(operands, 1)[1]);
  for_each_unrolled(size, [=](Index at, Index count) PROPFAN_INLINED {
    store(hn::Mul(hn::Add(load_codes(x + at, count), shift), factor), static_cast<float*>(result) + at, count);
  });
}

/// Encodes `value(at, count)` as Routines::encode_byte does.
template <class Value>
HWY_INLINE void encode(const float* numbers, void* result, Index size, const Value& value) {
  const float divisor = numbers[0];
  const float shift = numbers[1];
  const float low = numbers[2];
  const float high = numbers[3];
  for_each_unrolled(size, [=](Index at, Index count) PROPFAN_INLINED {
    const Vector steps = hn::Add(hn::Round(hn::Div(value(at, count), splat(divisor))), splat(shift));
    store_as_bytes(at_most(at_least(steps, low), high), static_cast<std::uint8_t*>(result) + at, count);
  });
}

void encode_byte(const void* const* operands, void* result, Index size) {
  encode(operand(operands, 1), result, size,
         [x = operand(operands, 0)](Index at, Index count) PROPFAN_INLINED { return load(x + at, count); });
}

void add_codes(const void* const* operands, void* result, Index size) {
  const float* numbers = operand(operands, 2);
  const auto decoder = [&](int index) PROPFAN_INLINED {
    // Adding 0 keeps the compiler from fusing the product with the sum, which would round once less.
    return [x = operand<std::int8_t>(operands, index), shift = numbers[4 + (2 * index)],
            factor = numbers[5 + (2 * index)]](Index at, Index count) PROPFAN_INLINED {
      return hn::MulAdd(hn::Add(load_codes(x + at, count), splat(shift)), splat(factor), splat(0));
    };
  };
  encode(numbers, result, size, [a = decoder(0), b = decoder(1)](Index at, Index count) PROPFAN_INLINED {
    return hn::Add(a(at, count), b(at, count));
  });
}

template <int Lowest>
void encode_by_operands(const void* const* operands, void* result, Index size) {
  const float* x = operand(operands, 0);
  const float* divisors = operand(operands, 1);
  const float* shifts = operand(operands, 2);
  for_each_unrolled(size, [=](Index at, Index count) PROPFAN_INLINED {
    const Vector whole = hn::Round(hn::Div(load(x + at, count), load(divisors + at, count)));
    const Vector steps = hn::Add(whole, load(shifts + at, count));
    store_as_bytes(at_most(at_least(steps, Lowest), Lowest + 255), static_cast<std::uint8_t*>(result) + at, count);
  });
}

// Without F16C, Highway's float16 conversions are not exact for infinities, NaN and denormals.
MapFunction find_widening(DataType from) {
  if (from == DataType::uint8 || from == DataType::boolean) return widen<std::uint8_t>;
  if (from == DataType::int8) return widen<std::int8_t>;
  if (from == DataType::int32) return widen<std::int32_t>;
  if (from == DataType::bfloat16) return widen<hwy::bfloat16_t>;
  if constexpr (HWY_TARGET <= HWY_AVX2) {
    if (from == DataType::float16) return widen<hwy::float16_t>;
  }
  return nullptr;
}

MapFunction find_narrowing(DataType to) {
  if (to == DataType::uint8 || to == DataType::int8) return narrow_to_byte;
  if constexpr (HWY_TARGET <= HWY_AVX2) {
    if (to == DataType::float16) return narrow_to<hwy::float16_t>;
  }
  return to == DataType::bfloat16 ? narrow_to<hwy::bfloat16_t> : nullptr;
}

void fill(float* to, Index size, float number) {
  for_each_unrolled(size, [=](Index at, Index count) PROPFAN_INLINED { store(splat(number), to + at, count); });
}

void scale(float* data, Index size, float factor) {
  for_each_vector(size, [=](Index at, Index count)
                            HWY_ATTR { store(hn::Mul(load(data + at, count), splat(factor)), data + at, count); });
}

/// Combines `term(start, count)` over `size` numbers lane by lane, in four chains so that none waits for the last.
template <Binary Combine, class Term>
HWY_INLINE Vector fold(Index size, float identity, const Term& term) {
  Vector chains[4] = {splat(identity), splat(identity), splat(identity), splat(identity)};
  Index at = 0;
  for (; at + 4 * lanes <= size; at += 4 * lanes) {
    PROPFAN_UNROLLED for (int chain = 0; chain < 4; ++chain) {
      chains[chain] = Combine(chains[chain], term(at + chain * lanes, lanes));
    }
  }
  for (; at + lanes <= size; at += lanes) chains[0] = Combine(chains[0], term(at, lanes));
  if (at < size) {
    chains[1] = Combine(chains[1], hn::IfThenElse(hn::FirstN(floats, size - at), term(at, size - at), splat(identity)));
  }
  return Combine(Combine(chains[0], chains[1]), Combine(chains[2], chains[3]));
}

/// Short stretches are summed as floats and those as doubles, so that the error does not grow with the size.
template <class Term>
HWY_INLINE double wide_sum(Index size, const Term& term) {
  constexpr Index stretch = 256 * lanes;
  double total = 0;
  for (Index start = 0; start < size; start += stretch) {
    const auto shifted = [&](Index at, Index count) HWY_ATTR { return term(start + at, count); };
    total += hn::ReduceSum(floats, fold<add>(std::min(stretch, size - start), 0, shifted));
  }
  return total;
}

/// It may pass over a NaN.
HWY_INLINE Vector fast_max(Vector a, Vector b) { return hn::Max(a, b); }

/// Each step waits for the one before, so short rows take them a few at a time, and fill one another's gaps.
void normalise(const float* from, const float* scale, const float* bias, float* to, Index rows, Index size,
               float epsilon, bool centre) {
  constexpr Index most_together = 8;
  const Index together = std::clamp<Index>(2048 / size, 1, most_together);
  for (; rows > 0; rows -= together, from += together * size, to += together * size) {
    const Index taken = std::min(together, rows);
    float means[most_together] = {};
    float factors[most_together];
    for (Index row = 0; centre && row < taken; ++row) {
      const auto element = [x = from + row * size](Index at, Index count) HWY_ATTR { return load(x + at, count); };
      means[row] = static_cast<float>(wide_sum(size, element) / static_cast<double>(size));
    }
    for (Index row = 0; row < taken; ++row) {
      const double squares = wide_sum(size, [x = from + row * size, mean = means[row]](Index at, Index count) HWY_ATTR {
        const Vector deviation = hn::Sub(load(x + at, count), splat(mean));
        return hn::Mul(deviation, deviation);
      });
      factors[row] = 1 / std::sqrt(static_cast<float>(squares / static_cast<double>(size)) + epsilon);
    }
    for (Index row = 0; row < taken; ++row) {
      const Vector mean = splat(means[row]), factor = splat(factors[row]);
      for_each_vector(size, [=](Index at, Index count) HWY_ATTR {
        Vector result = hn::Mul(hn::Sub(load(from + row * size + at, count), mean), factor);
        if (scale != nullptr) result = hn::Mul(result, load(scale + at, count));
        if (bias != nullptr) result = hn::Add(result, load(bias + at, count));
        store(result, to + row * size + at, count);
      });
    }
  }
}

/// Stores exp(x - largest), and returns its sum.
template <Unary Exp = normal_exp>
HWY_INLINE float exponentiate(const float* x, float* y, Index size, float largest) {
  return static_cast<float>(wide_sum(size, [=](Index at, Index count) HWY_ATTR {
    const Vector weight = Exp(hn::Sub(load(x + at, count), splat(largest)));
    store(weight, y + at, count);
    return weight;
  }));
}

void softmax(const float* x, float* y, Index size, bool log, bool denormals) {
  const auto element = [=](Index at, Index count) HWY_ATTR { return load(x + at, count); };
  const float largest = hn::ReduceMax(floats, fold<fast_max>(size, -infinity, element));
  const float sum = denormals ? exponentiate<exp>(x, y, size, largest) : exponentiate(x, y, size, largest);
  if (!log) return scale(y, size, 1 / sum);
  const float log_sum = std::log(sum);
  for_each_vector(size, [=](Index at, Index count) HWY_ATTR {
    store(hn::Sub(hn::Sub(load(x + at, count), splat(largest)), splat(log_sum)), y + at, count);
  });
}

float weigh_scores(float* scores, const float* mask, Index size, float scale, std::optional<float> replacing) {
  const auto adjust = [=](Index at, Index count) HWY_ATTR {
    const Vector term = mask != nullptr ? load(mask + at, count) : splat(0);
    Vector score = hn::MulAdd(load(scores + at), splat(scale), term);
    if (replacing) score = hn::IfThenElse(hn::Le(term, splat(*replacing)), term, score);
    store(score, scores + at);
    return score;
  };
  const float largest = hn::ReduceMax(floats, fold<fast_max>(size, -infinity, adjust));
  return exponentiate(scores, scores, size, largest == -infinity ? 0 : largest);
}

template <Binary Combine>
float fold_row(const float* x, Index size, float identity) {
  float results[lanes];
  store(fold<Combine>(size, identity, [=](Index at, Index count) HWY_ATTR { return load(x + at, count); }), results);
  Vector total = splat(identity);
  for (const float result : results) total = Combine(total, splat(result));
  return hn::GetLane(total);
}

double reduce_row(Reduction op, const float* x, Index size) {
  if (op == Reduction::min) return fold_row<min>(x, size, infinity);
  if (op == Reduction::max) return fold_row<max>(x, size, -infinity);
  return wide_sum(size, [=](Index at, Index count) HWY_ATTR { return load(x + at, count); });
}

std::array<float, 2> extremes(const float* x, Index size) {
  Vector low = splat(x[0]);
  Vector high = low;
  auto unordered = hn::IsNaN(low);
  Index at = 0;
  for (; at + 4 * lanes <= size; at += 4 * lanes) {
    const Vector a = load(x + at), b = load(x + at + lanes), c = load(x + at + 2 * lanes), d = load(x + at + 3 * lanes);
    low = hn::Min(low, hn::Min(hn::Min(a, b), hn::Min(c, d)));
    high = hn::Max(high, hn::Max(hn::Max(a, b), hn::Max(c, d)));
    unordered = hn::Or(unordered, hn::Or(hn::IsEitherNaN(a, b), hn::IsEitherNaN(c, d)));
  }
  for (; at < size; at += lanes) {
    const Vector a = hn::LoadNOr(splat(x[0]), floats, x + at, size - at);
    low = hn::Min(low, a);
    high = hn::Max(high, a);
    unordered = hn::Or(unordered, hn::IsNaN(a));
  }
  if (!hn::AllFalse(floats, unordered)) return {NAN, NAN};
  return {hn::ReduceMin(floats, low), hn::ReduceMax(floats, high)};
}

template <Binary Combine>
void fold_rows(std::span<const float* const> rows, Index columns, float factor, float* y) {
  Index done = 0;
  for (; done + 4 * lanes <= columns; done += 4 * lanes) {
    Vector totals[4];
    PROPFAN_UNROLLED for (int v = 0; v < 4; ++v) totals[v] = load(rows[0] + done + v * lanes);
    for (const float* row : rows.subspan(1)) {
      PROPFAN_UNROLLED for (int v = 0; v < 4; ++v) totals[v] = Combine(totals[v], load(row + done + v * lanes));
    }
    PROPFAN_UNROLLED for (int v = 0; v < 4; ++v) store(hn::Mul(totals[v], splat(factor)), y + done + v * lanes);
  }
  for_each_vector(columns - done, [=](Index at, Index count) HWY_ATTR {
    Vector total = load(rows[0] + done + at, count);
    for (const float* row : rows.subspan(1)) total = Combine(total, load(row + done + at, count));
    store(hn::Mul(total, splat(factor)), y + done + at, count);
  });
}

void reduce_rows(Reduction op, std::span<const float* const> rows, Index columns, float factor, float* y) {
  (op == Reduction::min   ? fold_rows<min>
   : op == Reduction::max ? fold_rows<max>
                          : fold_rows<add>)(rows, columns, factor, y);
}

}  // namespace

void add_vectors(Routines& routines) {
  routines.find_map = find_map;
  routines.find_activation = find_activation;
  routines.find_widening = find_widening;
  routines.find_narrowing = find_narrowing;
  routines.decode_int8 = decode<std::int8_t>;
  routines.decode_uint8 = decode<std::uint8_t>;
  routines.encode_byte = encode_byte;
  routines.add_codes = add_codes;
  routines.encode_int8 = encode_by_operands<-128>;
  routines.encode_uint8 = encode_by_operands<0>;
  routines.extremes = extremes;
  routines.fill = fill;
  routines.scale = scale;
  routines.normalise = normalise;
  routines.softmax = softmax;
  routines.weigh_scores = weigh_scores;
  routines.reduce_row = reduce_row;
  routines.reduce_rows = reduce_rows;
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void propfan::cpu::add_vector_routines(InstructionSet set, Routines& routines) {
  PROPFAN_FOR_SET(set, add_vectors)(routines);
}
#endif
