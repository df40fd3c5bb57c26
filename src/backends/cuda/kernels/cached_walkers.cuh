// Two ways for a warp to take `span` keys at a time into the running softmax of a block's rows, for
// cached_attention.cuh. `load` and `load_mask` only start to fetch, so that other work can come before `absorb`.
#pragma once

#include "mma.cuh"

/// Keys and values that follow each other, in memory of any kind.
struct KeyRun {
  const Stored* keys;
  const Stored* values;
  int first;  // the position of the first
  int count;  // may be more than a span, or none
};

/// On tensor cores, with the keys and the values as left operands, straight from memory. The order of a sum's terms
/// is free, so lane 4 g + t loads whole pieces of 16 bytes:
///
///     scores   keys g and g + 8, pieces t, t + 4…                 gives the rows 2 t and 2 t + 1 for those keys
///     results  values 2 t, 2 t + 1, 2 t + 8, 2 t + 9, pieces g, g + 8…   gives the same rows for those pieces
template <class Half>
class TensorWalker {
  static constexpr int tiles = depth + value_depth <= 128 ? 2 : 1;
  static constexpr int key_pieces = (depth + 31) / 32;
  static constexpr int value_pieces = (value_depth + 63) / 64;
  using Piece = Elements<Half, 8>;

 public:
  static constexpr int span = 16 * tiles;

  INLINE void load(const KeyRun& run) {
#pragma unroll
    for (int tile = 0; tile < tiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 2 * key_pieces; ++i) {
        const int key = 16 * tile + g_ + i % 2 * 8;
        const int start = i / 2 * 32 + 8 * t_;
        keys_[tile][i] = Piece::load(run.keys + key * depth + start, key < run.count && start < depth);
      }
#pragma unroll
      for (int i = 0; i < 4 * value_pieces; ++i) {
        const int key = 16 * tile + 2 * t_ + i % 2 + i % 4 / 2 * 8;
        const int start = i / 4 * 64 + 8 * g_;
        values_[tile][i] = Piece::load(run.values + key * value_depth + start, key < run.count && start < value_depth);
      }
    }
  }

  template <class Scores>
  INLINE void load_mask(const KeyRun& run, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < 4 * tiles; ++i) added_[i / 4][i % 4] = scores.added(2 * t_ + i % 2, run, g_ + i / 2 * 8);
  }

  template <class Scores>
  INLINE void absorb(const KeyRun& run, const Stored* queries, const Scores& scores) {
    float own[tiles][4] = {};
#pragma unroll
    for (int piece = 0; piece < key_pieces; ++piece) {
      const int start = 32 * piece + 8 * t_;
      const auto q = Piece::load(queries + min(g_, rows - 1) * depth + start, start < depth).raw;
#pragma unroll
      for (int i = 0; i < 2 * tiles; ++i) {
        const auto& upper = keys_[i / 2][2 * piece].raw.at;
        const auto& lower = keys_[i / 2][2 * piece + 1].raw.at;
        const int w = i % 2 * 2;
        multiply_fragments(Half(), own[i / 2], {upper[w], lower[w], upper[w + 1], lower[w + 1]}, q.at[w], q.at[w + 1]);
      }
    }
    float top[2] = {largest_[0], largest_[1]};
#pragma unroll
    for (int i = 0; i < 4 * tiles; ++i) {
      float& score = own[i / 4][i % 4];
      score = scores.finish(score, added_[i / 4][i % 4], 2 * t_ + i % 2, run, g_ + i / 2 * 8);
      top[i % 2] = fmaxf(top[i % 2], score);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      top[row] = over_keys(top[row], [](float a, float b) { return fmaxf(a, b); });
      const float shrink = shrinkage(largest_[row], top[row]);
      largest_[row] = top[row];
      total_[row] *= shrink;
#pragma unroll
      for (int i = 0; i < 8 * value_pieces; ++i) results_[i / 2][i % 2 * 2 + row] *= shrink;
    }
#pragma unroll
    for (int tile = 0; tile < tiles; ++tile) {
      unsigned weights[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float first = shrinkage(own[tile][2 * half], top[0]);
        const float second = shrinkage(own[tile][2 * half + 1], top[1]);
        total_[0] += first;
        total_[1] += second;
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                     : "=r"(weights[half])
                     : "r"(Half::encode_pair(first, second)));
      }
#pragma unroll
      for (int word = 0; word < 4 * value_pieces; ++word) {
        unsigned a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Piece* pair = values_[tile] + word / 4 * 4 + i / 2 * 2;
          a[i] = __byte_perm(pair[0].raw.at[word % 4], pair[1].raw.at[word % 4], i % 2 == 0 ? 0x5410 : 0x7632);
        }
        multiply_fragments(Half(), results_[word], a, weights[0], weights[1]);
      }
    }
  }

  /// To [row][state_pitch].
  INLINE void store(float* states) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = over_keys(total_[row], [](float a, float b) { return a + b; });
      if (2 * t_ + row >= rows) continue;
      float* const own = states + (2 * t_ + row) * state_pitch;
#pragma unroll
      for (int piece = 0; piece < value_pieces; ++piece) {
        float elements[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) elements[i] = results_[4 * piece + i / 2][i % 2 * 2 + row];
        if (64 * piece + 8 * g_ < value_depth) store_elements<types::float32, 8>(own + 64 * piece + 8 * g_, elements);
      }
      if (g_ == 0) store_elements<types::float32, 2>(own + value_depth, {largest_[row], sum});
    }
  }

 private:
  template <class Combine>
  static INLINE float over_keys(float value, Combine combine) {
#pragma unroll
    for (int step = 4; step < 32; step *= 2) value = combine(value, __shfl_xor_sync(~0U, value, step));
    return value;
  }

  const int g_ = threadIdx.x % 32 / 4;
  const int t_ = threadIdx.x % 4;
  Piece keys_[tiles][2 * key_pieces];
  Piece values_[tiles][4 * value_pieces];
  float added_[tiles][4];
  float results_[4 * value_pieces][4] = {};
  float largest_[2] = {-infinity(), -infinity()};
  float total_[2] = {};
};

/// In FP32 arithmetic. A team of `lanes` threads shares a key, with eight elements each, and has a softmax of its own.
template <class Real>
class ExactWalker {
  static constexpr int teams = 32 / lanes;
  static constexpr int each = 4;  // keys of a team
  using Piece = Elements<Real, 8>;

 public:
  static constexpr int span = teams * each;

  INLINE ExactWalker() {
#pragma unroll
    for (float& value : largest_) value = -infinity();
  }

  INLINE void load(const KeyRun& run) {
#pragma unroll
    for (int j = 0; j < each; ++j) {
      const int key = j * teams + team_;
      keys_[j] = Piece::load(run.keys + key * depth + start_, key < run.count && start_ < depth);
      values_[j] = Piece::load(run.values + key * value_depth + start_, key < run.count && start_ < value_depth);
    }
  }

  template <class Scores>
  INLINE void load_mask(const KeyRun& run, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < rows * each; ++i)
      added_[i / each][i % each] = scores.added(i / each, run, i % each * teams + team_);
  }

  template <class Scores>
  INLINE void absorb(const KeyRun& run, const Stored* queries, const Scores& scores) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const Piece q = Piece::load(queries + row * depth + start_, start_ < depth);
      float own[each];
      float top = largest_[row];
#pragma unroll
      for (int j = 0; j < each; ++j) {
        float product = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) product += q[i] * keys_[j][i];
        product = reduce_across<lanes>(product, [](float a, float b) { return a + b; });
        own[j] = scores.finish(product, added_[row][j], row, run, j * teams + team_);
        top = fmaxf(top, own[j]);
      }
      const float shrink = shrinkage(largest_[row], top);
      largest_[row] = top;
      total_[row] *= shrink;
#pragma unroll
      for (float& value : results_[row]) value *= shrink;
#pragma unroll
      for (int j = 0; j < each; ++j) {
        const float weight = shrinkage(own[j], top);
        total_[row] += weight;
#pragma unroll
        for (int i = 0; i < 8; ++i) results_[row][i] += weight * values_[j][i];
      }
    }
  }

  INLINE void store(float* states) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      float top = largest_[row];
#pragma unroll
      for (int step = lanes; step < 32; step *= 2) top = fmaxf(top, __shfl_xor_sync(~0U, top, step));
      const auto over_teams = [shrink = shrinkage(largest_[row], top)](float value) {
        value *= shrink;
#pragma unroll
        for (int step = lanes; step < 32; step *= 2) value += __shfl_xor_sync(~0U, value, step);
        return value;
      };
      const float sum = over_teams(total_[row]);
#pragma unroll
      for (float& value : results_[row]) value = over_teams(value);
      float* const own = states + row * state_pitch;
      if (team_ == 0 && start_ < value_depth) store_elements<types::float32, 8>(own + start_, results_[row]);
      if (threadIdx.x % 32 == 0) store_elements<types::float32, 2>(own + value_depth, {top, sum});
    }
  }

 private:
  const int team_ = threadIdx.x % 32 / lanes;
  const int start_ = threadIdx.x % lanes * 8;
  Piece keys_[each];
  Piece values_[each];
  float added_[rows][each];
  float results_[rows][8] = {};
  float largest_[rows];
  float total_[rows] = {};
};
