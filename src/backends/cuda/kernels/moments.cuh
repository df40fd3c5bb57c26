// The mean and variance of groups of channels in one pass. Each thread sums differences from its own first element,
// and the threads' moments are merged by Chan's formula in a fixed order, so a large mean costs no accuracy.
#pragma once

struct Moments {
  float count = 0;
  float mean = 0;
  float squares = 0;  // of the deviations from the mean, summed
};

/// Moments in global memory are padded, so that they take one load.
constexpr int moments_floats = 4;

/// An element is normalised as (x - mean) * factor.
struct alignas(8) Scaling {
  float mean;
  float factor;
};

INLINE Moments merge(const Moments& a, const Moments& b) {
  const float count = a.count + b.count;
  const float share = __fdividef(b.count, fmaxf(count, 1.0F));
  const float step = (b.mean - a.mean) * share;
  return {count, a.mean + step, a.squares + b.squares + step * a.count * (b.mean - a.mean)};
}

INLINE Scaling scaling_of(const Moments& moments, float epsilon) {
  return {moments.mean, scalar::rsqrt(moments.squares / moments.count + epsilon)};
}

INLINE void store_moments(float* to, const Moments& moments) {
  store_vector<moments_floats>(to, {moments.count, moments.mean, moments.squares, 0.0F});
}

/// For each of Groups groups, merges `fetch(group, i)` for i below `parts`, and has one thread call `finish(group,
/// total)`. All threads of the block must call it, and they meet at its end.
template <int Threads, int Groups, class Fetch, class Finish>
INLINE void pool(int parts, Fetch fetch, Finish finish) {
  constexpr int spare = Threads / Groups;
  constexpr int team = spare >= 32 ? 32 : spare >= 16 ? 16 : spare >= 8 ? 8 : spare >= 4 ? 4 : spare >= 2 ? 2 : 1;
  const int member = threadIdx.x % team;
  for (int first = 0; first < Groups; first += Threads / team) {
    const int group = first + threadIdx.x / team;
    Moments total;
    if (group < Groups) {
#pragma unroll 4
      for (int i = member; i < parts; i += team) total = merge(total, fetch(group, i));
    }
#pragma unroll
    for (int step = team / 2; step > 0; step /= 2) {
      total = merge(total, {__shfl_xor_sync(~0U, total.count, step), __shfl_xor_sync(~0U, total.mean, step),
                            __shfl_xor_sync(~0U, total.squares, step)});
    }
    if (group < Groups && member == 0) finish(group, total);
  }
  __syncthreads();
}

/// Pools moments that lie in global memory as [Groups, parts].
template <int Threads, int Groups, class Finish>
INLINE void pool_stored(const float* from, int parts, Finish finish) {
  const auto fetch = [&](int group, int i) {
    const auto stored = load_vector<moments_floats>(from + (group * parts + i) * moments_floats);
    return Moments{stored.at[0], stored.at[1], stored.at[2]};
  };
  pool<Threads, Groups>(parts, fetch, finish);
}

/// One thread's sums over rows of Width adjacent channels. Each run of Unit channels lies within one group.
template <int Width, int Unit, bool Centred>
class RunningMoments {
 public:
  INLINE void add(const float (&row)[Width], bool wanted) {
    if (!wanted) return;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      if (Centred && i % Unit == 0 && count_ == 0) shifts_[i / Unit] = row[i];
      const float difference = row[i] - shifts_[i / Unit];
      if (Centred) sums_[i / Unit] += difference;
      squares_[i / Unit] += difference * difference;
    }
    count_ += Unit;
  }

  /// Pools the moments of a block whose first Across x Down threads cover Across * Width channels of Down rows.
  template <int Threads, int Across, int Down, int GroupSize, class Finish>
  INLINE void pool_block(Finish finish) const {
    // The odd pitch spreads one thread's units over the banks.
    __shared__ float means[units][Threads + 1], squares[units][Threads + 1], counts[Threads];
    const auto count = static_cast<float>(count_);
    const float inverse = __fdividef(1.0F, fmaxf(count, 1.0F));
    counts[threadIdx.x] = count;
#pragma unroll
    for (int i = 0; i < units; ++i) {
      const float offset = sums_[i] * inverse;
      means[i][threadIdx.x] = shifts_[i] + offset;
      squares[i][threadIdx.x] = scalar::relu(squares_[i] - sums_[i] * offset);
    }
    __syncthreads();
    constexpr int units_in_group = GroupSize / Unit;
    const auto fetch = [&](unsigned group, unsigned i) {
      const unsigned unit = group * units_in_group + i % units_in_group;
      const unsigned thread = i / units_in_group * Across + unit / units;
      return Moments{counts[thread], means[unit % units][thread], squares[unit % units][thread]};
    };
    pool<Threads, Across * Width / GroupSize>(Down * units_in_group, fetch, finish);
  }

 private:
  static constexpr int units = Width / Unit;
  int count_ = 0;  // of the elements in each unit's sums
  float shifts_[units] = {};
  float sums_[units] = {};
  float squares_[units] = {};
};
