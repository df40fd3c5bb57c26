// Attention in FP32 arithmetic for any length and any head size up to 128, with a running softmax. Sixteen threads
// share `rows` queries: each has four of a step's 64 keys for the scores, and a sixteenth of the result's columns.
//
// The includer defines what attention.cuh needs, with `rows` in the place of `warps`.
#include "attention_mask.cuh"

using Stored = Type::Stored;

constexpr int block_rows = 16 * rows;
constexpr int padded_depth = (depth + 3) / 4 * 4;
constexpr int key_pitch =
    padded_depth / 8 * 8 + 4;  // an odd number of 16-byte words, which spreads rows over the banks
constexpr int weight_pitch = 68;
constexpr int columns = (value_depth + 15) / 16;
constexpr int span = columns % 4 == 0 ? 4 : columns % 2 == 0 ? 2 : 1;  // of a thread's columns, so many are adjacent

/// Widens Rows rows of Width elements; those from `count` on, and the rest of each up to Padded, become zeros.
template <int Rows, int Width, int Padded, int Pitch>
INLINE void fetch(float* to, const Stored* from, int64 stride, int count) {
  constexpr int each = Width % 4 == 0 ? 4 : 1;
#pragma unroll 8
  for (int first = 0; first < Rows * Padded; first += 256 * each) {
    const int place = first + threadIdx.x * each;
    if (Rows * Padded % (256 * each) != 0 && place >= Rows * Padded) break;
    const int row = place / Padded;
    const int column = place % Padded;
    const bool is_real = row < count && column < Width;
    if constexpr (sizeof(Stored) == 4) {
      copy_later<4 * each>(to + row * Pitch + column, is_real ? from + row * stride + column : from, is_real);
    } else {
      const auto elements = Elements<Type, each>::load(from + row * stride + column, is_real);
#pragma unroll
      for (int i = 0; i < each; ++i) to[row * Pitch + column + i] = elements[i];
    }
  }
}

extern "C" __global__ void __launch_bounds__(256)
    attention(Late<const Stored> late_q, Late<const Stored> late_k, Late<const Stored> late_v,
              Late<const int2> late_spans, Late<Stored> late_out, int queries, int keys, int heads, int heads_per_group,
              float scale, int64 q_batch, int64 q_row, int64 q_head, int64 k_batch, int64 k_row, int64 k_head,
              int64 v_batch, int64 v_row, int64 v_head, int64 spans_batch,
              float /*output_factor*/ GENERATED_PARAMETERS) {
  extern __shared__ __align__(16) float shared[];
  float* const query_tile = shared;
  float* const value_tile = query_tile + block_rows * key_pitch;
  float* const key_tile = value_tile + 64 * 16 * columns;
  float* const weight_tile = key_tile;  // once the keys have been used

  const int member = threadIdx.x % 16;
  const int own = threadIdx.x / 16 * rows;
  const int row_blocks = (queries + block_rows - 1) / block_rows;
  const int first_row = blockIdx.x % row_blocks * block_rows;
  const int head = blockIdx.x / row_blocks % heads;
  const int64 batch = blockIdx.x / row_blocks / heads;
  const int64 k_start = batch * k_batch + head / heads_per_group * k_head;
  const int64 v_start = batch * v_batch + head / heads_per_group * v_head;

  const Waited waited = begin_kernel();
  auto* q = late_q.after(waited) + batch * q_batch + head * q_head + first_row * q_row;
  auto* k = late_k.after(waited) + k_start;
  auto* v = late_v.after(waited) + v_start;
  GENERATED_FUNCTION;
  auto* out = late_out.after(waited);
  auto* spans = late_spans.after(waited) + batch * spans_batch;
  const auto [start_key, end_key, _] = keys_of_block<block_rows>(spans, first_row, queries, keys);
  Span seen[rows];
#pragma unroll
  for (int i = 0; i < rows; ++i) seen[i] = span_of(spans, first_row + own + i, queries, keys);
  if (end_key > 0) fetch<block_rows, depth, padded_depth, key_pitch>(query_tile, q, q_row, queries - first_row);
  float result[rows][columns] = {};
  float total[rows] = {};
  float largest[rows];
#pragma unroll
  for (float& value : largest) value = -infinity();

  for (int first_key = start_key; first_key < end_key; first_key += 64) {
    __syncthreads();
    fetch<64, depth, padded_depth, key_pitch>(key_tile, k + first_key * k_row, k_row, keys - first_key);
    fetch<64, value_depth, 16 * columns, 16 * columns>(value_tile, v + first_key * v_row, v_row, keys - first_key);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    float scores[rows][4] = {};
#pragma unroll 4
    for (int d = 0; d < padded_depth; d += 4) {
#pragma unroll
      for (int i = 0; i < rows * 4; ++i) {
        const auto query = load_vector<4>(query_tile + (own + i / 4) * key_pitch + d);
        const auto key = load_vector<4>(key_tile + (member + i % 4 * 16) * key_pitch + d);
#pragma unroll
        for (int j = 0; j < 4; ++j) scores[i / 4][i % 4] += query.at[j] * key.at[j];
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < rows; ++i) {
      const int64 row = min(first_row + own + i, queries - 1);
      float added[4] = {};
      if (!seen[i].is_plain) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const unsigned key = min(first_key + member + j * 16, keys - 1);
          const float2 pair = mask_at(batch, head, row, key / 8, key % 8 / 2);
          added[j] = member % 2 == 0 ? pair.x : pair.y;
        }
      }
      float top = largest[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int key = first_key + member + j * 16;
        const float score = cap_factor != 0 ? tanhf(scores[i][j] * cap_factor) : scores[i][j];
        scores[i][j] = key >= seen[i].first && key < seen[i].end ? with_mask(score, scale, added[j]) : -infinity();
        top = fmaxf(top, scores[i][j]);
      }
      top = reduce_across<16>(top, [](float a, float b) { return fmaxf(a, b); });
      const float base = top == -infinity() ? 0 : top;
      const float shrink = expf(largest[i] - base);
      largest[i] = top;
      total[i] *= shrink;
#pragma unroll
      for (float& value : result[i]) value *= shrink;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float weight = expf(scores[i][j] - base);
        total[i] += weight;
        weight_tile[(own + i) * weight_pitch + member + j * 16] = weight;
      }
    }
    __syncwarp();
#pragma unroll 4
    for (int key = 0; key < 64; key += 4) {
#pragma unroll
      for (int i = 0; i < rows; ++i) {
        const auto weights = load_vector<4>(weight_tile + (own + i) * weight_pitch + key);
#pragma unroll
        for (int j = 0; j < 4 * columns / span; ++j) {
          const auto values =
              load_vector<span>(value_tile + (key + j % 4) * 16 * columns + (j / 4 * 16 + member) * span);
#pragma unroll
          for (int c = 0; c < span; ++c) result[i][j / 4 * span + c] += weights.at[j % 4] * values.at[c];
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < rows; ++i) {
    const float sum = reduce_across<16>(total[i], [](float a, float b) { return a + b; });
    const float factor = sum == 0 && (zero_empty_rows || keys == 0) ? 0 : 1 / sum;
    const int row = first_row + own + i;
#pragma unroll
    for (int j = 0; j < columns; ++j) {
      const int column = (j / span * 16 + member) * span + j % span;
      if (row >= queries || column >= value_depth) continue;
      out[((batch * queries + row) * heads + head) * value_depth + column] =
          Type::encode(zero_nan_rows && sum != sum ? 0 : result[i][j] * factor);
    }
  }
}
