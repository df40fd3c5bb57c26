// Attention in 16 bits for any length, on tensor cores. A warp keeps 16 queries in registers and walks
// over the keys 64 at a time with a running softmax, so the scores are never stored.
//
// The includer defines what attention_mask.cuh needs, and Type, Result (Type, or 8-bit codes),
// and the constants depth and value_depth (multiples of 8), warps, zero_empty_rows and zero_nan_rows.
#include "attention_mask.cuh"
#include "mma.cuh"

using Stored = Type::Stored;

constexpr int keys_per_step = 64;
constexpr int key_steps = (depth + 15) / 16;
constexpr int value_steps = (value_depth + 15) / 16;
// Eight more than a row needs, which spreads the rows over the banks.
constexpr int key_pitch = key_steps * 16 + 8;
constexpr int value_pitch = value_steps * 16 + 8;
constexpr float log2_e = 1.44269504F;

/// Starts to copy Rows rows of Width elements; those from `count` on, and the padding of each, become zeros.
template <int Rows, int Width, int Pitch>
INLINE void fetch(Stored* to, const Stored* from, int64 stride, int count) {
  constexpr int chunks = (Pitch - 8) / 8;
#pragma unroll
  for (int first = 0; first < Rows * chunks; first += 32 * warps) {
    const int row = (first + threadIdx.x) / chunks;
    const int column = (first + threadIdx.x) % chunks * 8;
    if (Rows * chunks % (32 * warps) != 0 && row >= Rows) break;
    const bool is_real = row < count && column < Width;
    copy_later<16>(to + row * Pitch + column, is_real ? from + row * stride + column : from, is_real);
  }
}

extern "C" __global__ void __launch_bounds__(32 * warps)
    attention(Late<const Stored> late_q, Late<const Stored> late_k, Late<const Stored> late_v,
              Late<const int2> late_spans, Late<Result::Stored> late_out, int queries, int keys, int heads,
              int heads_per_group, float scale, int64 q_batch, int64 q_row, int64 q_head, int64 k_batch, int64 k_row,
              int64 k_head, int64 v_batch, int64 v_row, int64 v_head, int64 spans_batch,
              float output_factor GENERATED_PARAMETERS) {
  extern __shared__ __align__(16) Stored shared[];
  constexpr int block_rows = 16 * warps;
  Stored* const key_tiles = shared;
  Stored* const value_tiles = key_tiles + 2 * keys_per_step * key_pitch;
  Stored* const query_tile = value_tiles + 2 * keys_per_step * value_pitch;

  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int row_blocks = (queries + block_rows - 1) / block_rows;
  // Under a causal mask the last queries have the most to do, so they start first.
  const int pairs = gridDim.x / row_blocks;
  const int pair = causal ? blockIdx.x % pairs : blockIdx.x / row_blocks;
  const int first_row = (causal ? row_blocks - 1 - blockIdx.x / pairs : blockIdx.x % row_blocks) * block_rows;
  const int head = pair % heads;
  const int64 batch = pair / heads;
  const int64 q_start = batch * q_batch + head * q_head + first_row * q_row;
  const int64 k_start = batch * k_batch + head / heads_per_group * k_head;
  const int64 v_start = batch * v_batch + head / heads_per_group * v_head;
  const int warp_row = first_row + warp * 16;
  const int own_row = warp_row + lane / 4;  // and the one eight below

  const Waited waited = begin_kernel();
  auto* q = late_q.after(waited) + q_start;
  auto* k = late_k.after(waited) + k_start;
  auto* v = late_v.after(waited) + v_start;
  auto* spans = late_spans.after(waited) + batch * spans_batch;
  auto* out = late_out.after(waited);
  GENERATED_FUNCTION;
  const Span seen = keys_of_block<block_rows>(spans, first_row, queries, keys);
  const int start_key = seen.first / keys_per_step * keys_per_step;
  const int end_key = seen.end;
  const RowSpans visible(spans, own_row, queries, keys);
  const bool is_plain = has_spans ? visible.common.is_plain : !has_mask;
  const int warp_end = warp_max(max(visible.rows[0].end, visible.rows[1].end));
  const auto fetch_step = [&](int first_key) {
    if (first_key < end_key) {
      const int buffer = first_key / keys_per_step % 2 * keys_per_step;
      fetch<keys_per_step, depth, key_pitch>(key_tiles + buffer * key_pitch, k + first_key * k_row, k_row,
                                             keys - first_key);
      fetch<keys_per_step, value_depth, value_pitch>(value_tiles + buffer * value_pitch, v + first_key * v_row, v_row,
                                                     keys - first_key);
    }
    commit_copies();
  };
  if (end_key > 0) fetch<block_rows, depth, key_pitch>(query_tile, q, q_row, queries - first_row);
  fetch_step(start_key);

  unsigned query[key_steps][4];
  float result[2 * value_steps][4] = {};
  float largest[2] = {-infinity(), -infinity()};
  float total[2] = {};
  // Without a mask the scale, which the host makes sure is positive, goes into the exponent's factor.
  const float to_exponent = is_plain ? scale * log2_e : log2_e;

  for (int first_key = start_key; first_key < end_key; first_key += keys_per_step) {
    fetch_step(first_key + keys_per_step);
    const auto key_of = [&](int tile, int i) { return first_key + tile * 8 + lane % 4 * 2 + i % 2; };
    float2 added[8][2];
    if (!is_plain) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        added[i % 8][i / 8] =
            mask_at(batch, head, min(own_row + i / 8 * 8, queries - 1), min(key_of(i % 8, 0), keys - 1) / 2);
      }
    }
    await_copies<1>();
    __syncthreads();
    if (first_key == start_key) {
#pragma unroll
      for (int step = 0; step < key_steps; ++step) {
        load_matrices(query[step], query_tile + (warp * 16 + lane % 16) * key_pitch + step * 16 + lane / 16 * 8);
      }
    }
    // The keys of this step that some query of this warp sees.
    const int live = warp_end - first_key;
    if (warp_row < queries && live > 0) {
      const int buffer = first_key / keys_per_step % 2 * keys_per_step;
      float scores[8][4] = {};
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        if (part * 16 >= live) break;
#pragma unroll
        for (int step = 0; step < key_steps; ++step) {
          unsigned key[4];
          load_matrices(key, key_tiles + (buffer + part * 16 + lane / 16 * 8 + lane % 8) * key_pitch + step * 16 +
                                 lane / 8 % 2 * 8);
          multiply_fragments(Type{}, scores[2 * part], query[step], key[0], key[1]);
          multiply_fragments(Type{}, scores[2 * part + 1], query[step], key[2], key[3]);
        }
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i / 4][i % 4] = capped(scores[i / 4][i % 4]);
      if (!is_plain) {
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          const float2 pair = added[i / 4][i % 4 / 2];
          scores[i / 4][i % 4] = with_mask(scores[i / 4][i % 4], scale, i % 2 == 0 ? pair.x : pair.y);
        }
      }
      if (!visible.sees_all(first_key, keys_per_step)) {
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          if (!visible.sees(i % 4 / 2, key_of(i / 4, i))) scores[i / 4][i % 4] = -infinity();
        }
      }

#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float top = largest[half];
#pragma unroll
        for (int i = 0; i < 16; ++i) top = fmaxf(top, scores[i / 2][2 * half + i % 2]);
        top = reduce_across<4>(top, [](float a, float b) { return fmaxf(a, b); });
        const float base = top == -infinity() ? 0 : top;
        const float shrink = power_of_two((largest[half] - base) * to_exponent);
        largest[half] = top;
        total[half] *= shrink;
#pragma unroll
        for (int i = 0; i < 4 * value_steps; ++i) result[i / 2][2 * half + i % 2] *= shrink;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          float& score = scores[i / 2][2 * half + i % 2];
          // A mask's huge numbers must cancel before they are multiplied.
          score = power_of_two(has_mask ? (score - base) * to_exponent : fmaf(score, to_exponent, -base * to_exponent));
          total[half] += score;
        }
      }

#pragma unroll
      for (int part = 0; part < 4; ++part) {
        if (part * 16 >= live) break;
        unsigned weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          weights[i] = Type::encode_pair(scores[2 * part + i / 2][i % 2 * 2], scores[2 * part + i / 2][i % 2 * 2 + 1]);
        }
#pragma unroll
        for (int step = 0; step < value_steps; ++step) {
          unsigned value[4];
          load_transposed(value,
                          value_tiles + (buffer + part * 16 + lane % 16) * value_pitch + step * 16 + lane / 16 * 8);
          multiply_fragments(Type{}, result[2 * step], weights, value[0], value[1]);
          multiply_fragments(Type{}, result[2 * step + 1], weights, value[2], value[3]);
        }
      }
    }
    if (first_key + 2 * keys_per_step < end_key) __syncthreads();
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = reduce_across<4>(total[half], [](float a, float b) { return a + b; });
    const float factor = sum == 0 && (zero_empty_rows || keys == 0) ? 0 : output_factor / sum;
    const int row = own_row + half * 8;
    if (row >= queries) continue;
    Result::Stored* const to = out + ((batch * queries + row) * heads + head) * value_depth + lane % 4 * 2;
#pragma unroll
    for (int tile = 0; tile < value_depth / 8; ++tile) {
      const auto value = [&](int i) { return zero_nan_rows && sum != sum ? 0 : result[tile][2 * half + i] * factor; };
      store_rounded<Result, 2>(to + tile * 8, {value(0), value(1)});
    }
  }
}
