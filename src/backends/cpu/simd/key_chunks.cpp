// Dot products of one query with rows of keys, their softmax, and the weighted sum of rows of values.
#include "backends/cpu/simd/key_chunks.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/key_chunks.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

constexpr Index together = 4;  // keys, or vectors of a value
constexpr Index line = 16;     // floats

/// Of the upcoming keys or values, those that are due after the chunk's row `done`.
HWY_INLINE void prefetch(const KeyChunk& chunk, const float* rows, Index stride, Index size, Index done, Index& next) {
  for (; next < chunk.upcoming_end &&
         (next - chunk.upcoming) * chunk_keys <= done * (chunk.upcoming_end - chunk.upcoming);
       ++next) {
    for (Index at = 0; at < size; at += line) __builtin_prefetch(rows + (next * stride) + at, 0, 2);
  }
}

HWY_INLINE void multiply_keys(const KeyChunk& chunk, float* scores) {
  Index next = chunk.upcoming;
  for (Index first = 0; first < chunk.count; first += together) {
    prefetch(chunk, chunk.keys, chunk.key_stride, chunk.key_size, first + together, next);
    const float* rows[together];
    Vector sums[together];
    PROPFAN_UNROLLED for (Index i = 0; i < together; ++i) {
      const Index key = std::min(first + i, chunk.count - 1);
      rows[i] = chunk.keys + (key * chunk.key_stride);
      sums[i] = splat(0);
    }
    for_each_vector(chunk.key_size, [&](Index at, Index count) PROPFAN_INLINED {
      const Vector query = load(chunk.query + at, count);
      PROPFAN_UNROLLED for (Index i = 0; i < together; ++i) sums[i] =
          hn::MulAdd(load(rows[i] + at, count), query, sums[i]);
    });
    PROPFAN_UNROLLED for (Index i = 0; i < together; ++i) scores[first + i] = hn::ReduceSum(floats, sums[i]);
  }
}

/// Scales and masks the scores, fills their last vector with minus infinity, and returns the largest.
HWY_INLINE float adjust_scores(const KeyChunk& chunk, float* scores) {
  float gathered[chunk_keys];
  const float* mask = chunk.mask;
  if (mask != nullptr && chunk.mask_stride != 1) {
    for (Index key = 0; key < chunk.count; ++key) gathered[key] = mask[key * chunk.mask_stride];
    mask = gathered;
  }
  Vector largest = splat(-INFINITY);
  for_each_vector(chunk.count, [&](Index at, Index count) PROPFAN_INLINED {
    Vector score = hn::Mul(load(scores + at, count), splat(chunk.scale));
    if (chunk.cap) score = hn::Mul(tanh(hn::Div(score, splat(*chunk.cap))), splat(*chunk.cap));
    if (mask != nullptr) {
      const Vector term = load(mask + at, count);
      score = hn::Add(score, term);
      if (chunk.replacing) score = hn::IfThenElse(hn::Le(term, splat(*chunk.replacing)), term, score);
    }
    score = hn::IfThenElse(hn::FirstN(floats, static_cast<std::size_t>(count)), score, splat(-INFINITY));
    store(score, scores + at);
    largest = hn::IfThenElse(hn::Gt(score, largest), score, largest);
  });
  return hn::ReduceMax(floats, largest);
}

template <Index Vectors>
HWY_INLINE void sum_values(const KeyChunk& chunk, const float* weights, Index column, Index count, float* result) {
  Vector sums[Vectors];
  PROPFAN_UNROLLED for (Vector& sum : sums) sum = splat(0);
  const float* row = chunk.values + column;
  Index next = column == 0 ? chunk.upcoming : chunk.upcoming_end;
  for (Index key = 0; key < chunk.count; ++key, row += chunk.value_stride) {
    prefetch(chunk, chunk.values, chunk.value_stride, chunk.value_size, key, next);
    const Vector weight = splat(weights[key]);
    PROPFAN_UNROLLED for (Index i = 0; i < Vectors; ++i) sums[i] =
        hn::MulAdd(load(row + (i * lanes), count), weight, sums[i]);
  }
  PROPFAN_UNROLLED for (Index i = 0; i < Vectors; ++i) store(sums[i], result + column + (i * lanes), count);
}

}  // namespace

void attend_to_chunk(const KeyChunk& chunk, float* result) {
  float scores[chunk_keys];
  multiply_keys(chunk, scores);
  const float largest = adjust_scores(chunk, scores);
  Vector sum = splat(0);
  for (Index at = 0; at < chunk.count; at += lanes) {
    const Vector weights = normal_exp(hn::Sub(load(scores + at), splat(largest == -INFINITY ? 0 : largest)));
    store(weights, scores + at);
    sum = hn::Add(sum, weights);
  }
  Index column = 0;
  for (; column + (together * lanes) <= chunk.value_size; column += together * lanes) {
    sum_values<together>(chunk, scores, column, lanes, result);
  }
  for (; column < chunk.value_size; column += lanes) {
    sum_values<1>(chunk, scores, column, std::min(lanes, chunk.value_size - column), result);
  }
  result[chunk.value_size] = largest;
  result[chunk.value_size + 1] = hn::ReduceSum(floats, sum);
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
propfan::cpu::ChunkAttention propfan::cpu::choose_chunk_attention(Index lanes) {
  return PROPFAN_FOR_LANES(lanes, attend_to_chunk);
}
#endif
