// LayerNorm or RMSNorm of a product's rows, inside the product's kernel or before it.
//
// The includer defines the types Source, Gain and Shift, and the constants depth (a multiple of 8), centre, epsilon,
// has_gain and has_shift.
#pragma once

/// One thread's share of a row, of which Threads have eight elements in turn. As for `reduce_across`, they are a warp
/// or the block.
template <int Threads>
class RowNorm {
 public:
  /// Starts to fetch the constants, if there are registers for them.
  INLINE RowNorm(const Gain::Stored* gain, const Shift::Stored* shift) : gain_(gain), shift_(shift) {
#pragma unroll
    for (int i = 0; i < (holds_factors ? each : 0); ++i) held_[i] = load_factors(i);
  }

  /// Calls `take(k, values)` for each of the thread's runs of eight.
  template <class Take>
  INLINE void apply(const Source::Stored* row, const Take& take) const {
    Elements<Source, 8> x[each];
#pragma unroll
    for (int i = 0; i < each; ++i) x[i] = Elements<Source, 8>::load(row + start(i), start(i) < depth);
    const auto mean_of = [&](const auto& term) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 8 * each; ++i) sum += start(i / 8) < depth ? term(x[i / 8][i % 8]) : 0;
      return reduce_across<Threads>(sum, [](float a, float b) { return a + b; }) * (1.0F / depth);
    };
    const float mean = centre ? mean_of([](float value) { return value; }) : 0;
    const float factor = rsqrtf(mean_of([&](float value) { return (value - mean) * (value - mean); }) + epsilon);
#pragma unroll
    for (int i = 0; i < each; ++i) {
      if (start(i) >= depth) break;
      const Factors own = holds_factors ? held_[i] : load_factors(i);
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        values[j] = (x[i][j] - mean) * factor * (has_gain ? own.gain[j] : 1) + (has_shift ? own.shift[j] : 0);
      }
      take(start(i), values);
    }
  }

 private:
  static constexpr int each = (depth / 8 + Threads - 1) / Threads;
  static constexpr bool holds_factors = each <= 4;

  struct Factors {
    Elements<Gain, 8> gain;
    Elements<Shift, 8> shift;
  };

  static INLINE int start(int i) { return (i * Threads + threadIdx.x % Threads) * 8; }

  INLINE Factors load_factors(int i) const {
    return {Elements<Gain, 8>::load(gain_ + start(i), has_gain && start(i) < depth),
            Elements<Shift, 8>::load(shift_ + start(i), has_shift && start(i) < depth)};
  }

  const Gain::Stored* gain_;
  const Shift::Stored* shift_;
  Factors held_[holds_factors ? each : 1];
};

#ifdef KERNEL_normalise_rows
/// Each row has row_threads threads: a warp or the block.
extern "C" __global__ void __launch_bounds__(128)
    normalise_rows(Late<const Source::Stored> late_x, GainInput gain, ShiftInput shift, Late<Type::Stored> late_out,
                   int64 rows) {
  const RowNorm<row_threads> norm(gain.early(), shift.early());
  const Waited waited = begin_kernel();
  const int64 row = thread_index() / row_threads;
  if (row >= rows) return;
  const int64 start = row * depth;
  auto* out = late_out.after(waited) + start;
  norm.apply(late_x.after(waited) + start,
             [&](int k, const float (&values)[8]) { store_elements<Type, 8>(out + k, values); });
}
#endif
