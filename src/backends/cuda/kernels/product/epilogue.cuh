// What a product does with its sums, whichever main loop made them: out = epilogue(activate(a w + bias + residual)).
//
// Warps store straight from their accumulators. A warp has `slabs` slabs of 16 rows, by `columns`. Lane 4 g + t has the
// rows g and g + 8 of each, which are its *parts*, and two of every eight columns. The weights' columns are packed in
// the order that makes those adjacent in the result, in *runs* of eight:
//
//   sums of a slab    0  1  2  3    4  5  6  7    8  9 10 11   12 13 14 15   16 ...
//   row               g  g g+8 g+8  g  g g+8 g+8  ...
//   place in the run  0  1  0  1    2  3  2  3    4  5  4  5    6  7  6  7    0 of the next run
//
// The includer defines the result's Type, BiasType, ResidualType, Sum (the accumulators' type), what apply_terms.cuh
// needs, and these constants:
//   slabs, columns
//   adjacent         8 or 16 columns in a row for each thread, so that it stores 16 bytes if it can
//   ragged           rows are not 16-byte aligned
//   staging          such rows are longer than a run, and leave through shared memory
//   early_residual   the main loop has registers for all of it at once, and calls load_residual()
//   has_activation   activate() is not the identity
//   has_epilogue     InlineFunction::epilogue follows, and PREFETCH_EXTRAS(ending) fetches what it will read
//   gated            it takes two columns for each result; runs of 32 from the weights' two halves alternate
//   guarded          a result that overflows float16 is reported
//   stores_moments   of the result's rows, as row_moments.cuh has them
//   norms_operand    the rows of `a` go through a norm; the weights' columns sum to zero if it is to `centre` them
//   norms_residual   those of the residual do, and then have a gain for each column
//   norm_slots, centre, epsilon
//   holds_moments    the main loop has registers for the slots, and joins them while its last products run
//   early_columns    and for that bias or gain
#pragma once

#include "apply_terms.cuh"
#include "product/params.cuh"
#include "row_moments.cuh"

using Stored = Type::Stored;

constexpr int runs = columns / 32;  // for each thread and row
constexpr int parts = 2 * slabs;
constexpr int staged_width = columns + 8;  // a warp stages eight ragged rows of so many elements

constexpr bool has_norm = norms_operand || norms_residual;

using Words = Vector<unsigned, adjacent * sizeof(Stored) / 4>;
using Sums = Sum[slabs][columns / 2];

/// Of `count` elements that remain in the row; the rest are zero.
template <class From>
INLINE Elements<From, 8> load_eight(const typename From::Stored* from, int count) {
  if constexpr (!ragged) return Elements<From, 8>::load(from, count > 0);
  Vector<typename From::Stored, 8> stored;
#pragma unroll
  for (int i = 0; i < 8; ++i) stored.at[i] = i < count ? from[i] : 0;
  return narrow::bits_as<Elements<From, 8>>(stored);
}

/// Of one warp, for one tile. `RowOf` gives the row of a thread's part; one that is not stored is `height` or more.
template <class RowOf>
class Epilogue {
 public:
  /// The warp's columns start at `x`, and those of its group end at `end`.
  INLINE Epilogue(const ProductParams& p, int x, int end, RowOf row_of)
      : p_(p), x_(x), end_(end), lane_(threadIdx.x % 32), row_of_(row_of) {}

  /// Gives the sums their first values. Of the blocks that share a tile, one is `first`.
  INLINE void start(Sums& sums, const BiasType::Stored* bias, const float* scale, bool first) const {
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      const bool has_bias = !scaled && !norms_operand && bias != nullptr && first;
      const auto values = load_eight<BiasType>(bias + column_of(run), has_bias ? count_from(run) : 0);
#pragma unroll
      for (int i = 0; i < 8 * parts; ++i) sums[i / 16][place(i / 8, run, i % 8)] = values[i % 8];
    }
    if (scaled && lane_ * 32 < columns && x_ + lane_ * 32 < p_.width) {
      prefetch_line(scale + x_ + lane_ * 32);
      prefetch_line(bias + x_ + lane_ * 32);
    }
  }

  /// For a tensor of the result's shape that is read after the products.
  template <class T>
  INLINE void prefetch(const T* tensor) const {
    prefetch(tensor, result_width());
  }

  template <class T>
  INLINE void prefetch(const T* tensor, int pitch) const {
    constexpr int line = 128 / sizeof(T);
    constexpr int count = gated ? columns / 2 : columns;
#pragma unroll
    for (int first = 0; first < count; first += 4 * line) {
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        const int offset = first + lane_ % 4 * line;
        const int column = (gated ? x_ / 2 : x_) + offset;
        if (offset < count && row_of_(part) < p_.height && column < result_width()) {
          prefetch_line(tensor + static_cast<int64>(row_of_(part)) * pitch + column);
        }
      }
    }
  }

  /// For one with an element for each column of the result.
  template <class T>
  INLINE void prefetch_columns(const T* vector) const {
    const int offset = lane_ * static_cast<int>(128 / sizeof(T));
    const int column = (gated ? x_ / 2 : x_) + offset;
    if (offset < (gated ? columns / 2 : columns) && column < result_width()) prefetch_line(vector + column);
  }

  /// The four threads of a row share out the first slots of its spans.
  INLINE void load_moments(const float2* moments, int part, int span) {
    const float2* const from = moments + slot_at(min(row_of_(part), p_.height - 1), norm_slots, 0);
#pragma unroll
    for (int i = 0; i < slots_each; ++i)
      shares_[part][i] = slot(i, span) < norm_slots ? from[8 * slot(i, span)] : float2{};
  }

  /// Finds what the norm does to the row.
  INLINE void join_moments(int part, int span) {
    MomentSums<4> sums(shares_[part][0].x);
#pragma unroll
    for (int i = 0; i < slots_each; ++i) sums.add(shares_[part][i], max(min(span, norm_slots - slot(i, span)), 0));
    const auto [mean, variance] = sums.finish(1.0F / norm_slots);
    // Such a row is constant as it is stored, and a large factor would only magnify errors of rounding.
    const bool is_flat = centre && variance * 0x1p24F < mean * mean;
    means_[part] = centre ? mean : 0;
    factors_[part] = is_flat ? 0 : rsqrtf(variance + (centre ? 0 : mean * mean) + epsilon);
  }

  /// Both for all parts, with the loads of a slab on their way together.
  INLINE void take_moments(const float2* moments) {
#pragma unroll
    for (int part = 0; part < parts; part += 2) {
      load_moments(moments, part, 1);
      load_moments(moments, part + 1, 1);
      join_moments(part, 1);
      join_moments(part + 1, 1);
    }
  }

  /// The bias that follows the operand's norm, or the gain of the residual's.
  INLINE void load_columns(const BiasType::Stored* bias, const BiasType::Stored* gain, bool adds_bias) {
    const BiasType::Stored* const from = norms_operand ? bias : gain;
    const bool is_wanted = norms_residual || (bias != nullptr && adds_bias);
#pragma unroll
    for (int run = 0; run < runs; ++run)
      columns_[run] = load_eight<BiasType>(from + column_of(run), is_wanted ? count_from(run) : 0);
  }

  INLINE void load_residual(const ResidualType::Stored* residual, int part, bool wanted = true) {
    const int row = row_of_(part);
    const ResidualType::Stored* from = residual + static_cast<int64>(row) * p_.residual_pitch;
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      const int count = row < p_.height && wanted ? count_from(run) : 0;
      if constexpr (adjacent == 8 || sizeof(ResidualType::Stored) > 1) {
        added_[part][run] = load_eight<ResidualType>(from + column_of(run), count);
      } else if (run % 2 == 0) {
        const auto both = Elements<ResidualType, 16>::load(from + column_of(run), count > 0);
#pragma unroll
        for (int i = 0; i < 4; ++i) added_[part][run + i / 2].raw.at[i % 2] = both.raw.at[i];
      }
    }
  }

  /// Makes totals of the sums. Those of 8-bit operands get their scale now, and their bias if `adds_bias`.
  INLINE void take(const Sums& sums, const BiasType::Stored* bias, const float* scale, bool adds_bias) {
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      // Columns past the end are never stored, so any factors will do for them.
      const int column = ragged ? column_of(run) : min(column_of(run), p_.width - 8);
      const int count = !scaled ? 0 : ragged ? p_.width - column : 8;
      const auto factors = load_eight<types::float32>(scale + column, count);
      const auto offsets = load_eight<BiasType>(bias + column, adds_bias ? count : 0);
#pragma unroll
      for (int i = 0; i < 8 * parts; ++i) {
        const float product = sums[i / 16][place(i / 8, run, i % 8)];
        if constexpr (norms_operand) {
          total(i / 8, run, i % 8) = product * factors_[i / 8] + columns_[run][i % 8];
        } else {
          total(i / 8, run, i % 8) = scaled ? product * factors[i % 8] + offsets[i % 8] : product;
        }
      }
    }
  }

  INLINE float& total(int part, int run, int i) { return totals_[part / 2][place(part, run, i)]; }

  /// Finishes a part and stores it. `generated` is InlineFunction::epilogue, and `staged` the warp's shared memory.
  template <class Generated>
  INLINE void store(int part, const ResidualType::Stored* residual, const Generated& generated, Stored* out,
                    Stored* staged) {
    if constexpr (has_residual && !early_residual) load_residual(residual, part);
    const int row = row_of_(part);
    // Before any store, so that its loads can all be on their way together.
    if constexpr (has_epilogue) apply(generated, part, row);

    Stored* const to = out + static_cast<int64>(row) * p_.result_pitch;
#pragma unroll
    for (int run = 0; run < runs; run += runs_each) {
      float results[adjacent];
#pragma unroll
      for (int i = 0; i < adjacent; ++i)
        results[i] = has_epilogue ? total(part, run, i) : activated(part, run + i / 8, i % 8);
      Words words;
      store_rounded<Type>(reinterpret_cast<Stored*>(&words), results);
      const bool is_stored = row < p_.height && is_inside(run);
      if constexpr (staging) {
        *reinterpret_cast<Words*>(staged + lane_ / 4 * staged_width + run * 32 + lane_ % 4 * 8) = words;
      } else if constexpr (ragged) {
        store_singly(to + column_of(run), words, is_stored ? count_from(run) : 0);
      } else {
        store_words_if(is_stored, to + column_of(run), words);
      }
      if constexpr (guarded) {
#pragma unroll
        for (const unsigned pair : words.at) top_ = larger_halves(top_, pair);
      }
    }
    if constexpr (staging) store_staged(row, staged, out);
  }

  /// Of the parts that are `wanted`, after they are stored.
  template <class Wanted>
  INLINE void report_overflows(Reports* reports, const Wanted& wanted) {
    // Adding to the exponents carries into the signs only from an infinity.
    if (!guarded || __builtin_expect(((top_ & 0x7c007c00) + 0x04000400 & 0x80008000) == 0, 1)) return;
    float top = 0;
#pragma unroll
    for (int i = 0; i < parts * runs; i += runs_each) {
      // An activation that reaches so far is a ReLU there.
      float wide[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float value = total(i / runs, i % runs, j);
        wide[j] = has_activation && !has_epilogue ? fmaxf(value, 0) : value;
      }
      const bool is_stored = wanted(i / runs) && row_of_(i / runs) < p_.height && is_inside(i % runs);
      top = fmaxf(top, is_stored ? largest_finite(wide) : 0);
    }
    check_range({top}, reports, p_.guard);
  }

  /// Likewise. Each run of the warp is a slot, and all are a span.
  template <class Wanted>
  INLINE void store_moments(float2* moments, const Wanted& wanted) {
    const int count = min(runs, (end_ - x_) / 32);
    const float weight = __fdividef(1.0F, 32.0F * count);
    if (wanted(0) && row_of_(0) == 0 && x_ == 0 && lane_ == 0) moments->x = runs;
    float2 own[parts];
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      MomentSums<4> sums(activate(total(part, 0, 0)));
#pragma unroll
      for (int run = 0; run < runs; ++run) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = activate(total(part, run, i));
        sums.add(values, run < count);
      }
      own[part] = sums.finish(weight);
    }
#pragma unroll
    for (int i = 0; i < (runs + 3) / 4 * parts; ++i) {
      const int row = row_of_(i % parts);
      const int run = i / parts * 4 + lane_ % 4;
      if (wanted(i % parts) && run < count && row < p_.height)
        moments[slot_at(row, p_.width / 32, x_ / 32 + run)] = own[i % parts];
    }
  }

 private:
  static constexpr int slots_each = (norm_slots + 3) / 4;
  static constexpr int runs_each = gated ? 2 : adjacent / 8;  // that are stored together

  /// Among the sums of the part's slab.
  static INLINE constexpr int place(int part, int run, int i) { return run * 16 + i / 2 * 4 + part % 2 * 2 + i % 2; }

  /// Of a run, in the order in which the weights are packed.
  INLINE int start_of(int run) const {
    return x_ + lane_ % 4 * adjacent + (adjacent == 16 ? run / 2 * 64 + run % 2 * 8 : run * 32);
  }
  INLINE int column_of(int run) const {
    return gated ? x_ / 2 + run / 2 * 32 + lane_ % 4 * 8 + run % 2 * (p_.width / 2) : start_of(run);
  }
  INLINE bool is_inside(int run) const { return start_of(run) < end_; }
  /// How many columns there are from that one on.
  INLINE int count_from(int run) const { return end_ - start_of(run); }
  INLINE int result_width() const { return gated ? p_.width / 2 : p_.width; }

  INLINE float activated(int part, int run, int i) {
    float residual = has_residual ? added_[part][run][i] : 0;
    if constexpr (norms_residual)
      residual = fmaf(residual, factors_[part], -means_[part] * factors_[part]) * columns_[run][i];
    return apply_terms(total(part, run, i), residual, p_.terms);
  }

  INLINE int slot(int i, int span) const { return (4 * i + (lane_ & 3)) * span; }

  /// Leaves the results in the place of the totals.
  template <class Generated>
  INLINE void apply(const Generated& generated, int part, int row) {
#pragma unroll
    for (int run = 0; run < runs; run += runs_each) {
      float operands[2][8];
      float results[8];
#pragma unroll
      for (int i = 0; i < 8 * runs_each; ++i) operands[i / 8][i % 8] = activated(part, run + i / 8, i % 8);
      generated(min(row, p_.height - 1), min(column_of(run), result_width() - 8) >> 3, operands[0], operands[1],
                results);
#pragma unroll
      for (int i = 0; i < 8; ++i) total(part, run, i) = results[i];
    }
  }

  /// The first `count`.
  static INLINE void store_singly(Stored* to, const Words& words, int count) {
    const auto rounded = narrow::bits_as<Vector<Stored, adjacent>>(words);
#pragma unroll
    for (int i = 0; i < adjacent; ++i) {
      if (i < count) to[i] = rounded.at[i];
    }
  }

  /// Unaligned rows leave through shared memory, so that a warp still writes adjacent elements.
  INLINE void store_staged(int row, const Stored* staged, Stored* out) const {
    __syncwarp();
#pragma unroll 2
    for (int down = 0; down < 8; ++down) {
      const int its_row = __shfl_sync(~0U, row, 4 * down);
      if (its_row >= p_.height) continue;
      Stored* const line = out + static_cast<int64>(its_row) * p_.result_pitch + x_ + lane_;
#pragma unroll
      for (int run = 0; run < runs; ++run) {
        if (x_ + lane_ + run * 32 < p_.width) line[run * 32] = staged[down * staged_width + lane_ + run * 32];
      }
    }
    __syncwarp();
  }

  const ProductParams& p_;
  int x_;
  int end_;
  int lane_;
  RowOf row_of_;
  unsigned top_ = 0;  // the largest magnitudes among the rounded pairs, stored or not
  Elements<ResidualType, 8> added_[parts][runs];
  Elements<BiasType, 8> columns_[runs];
  float2 shares_[parts][slots_each];
  float means_[parts];
  float factors_[parts];
  float totals_[slabs][columns / 2];
};
