// Attention in 16 bits for any length, on mma.sync. A warp has one or two slabs of 16 queries, and walks over the keys
// a step at a time with a running softmax, so the scores are never stored. Two slabs share each load of keys and
// values.
//
// The includer defines what attention_mask.cuh needs, and Type, Result (Type, or 8-bit codes), and the constants depth
// and value_depth (multiples of 8), warps, slabs, keys_per_step (16, 32 or 64), zero_empty_rows and zero_nan_rows.
#include "attention_mask.cuh"
#include "mma.cuh"

using Stored = Type::Stored;

constexpr int buffers = HAS_ASYNC_COPY ? 2 : 1;
constexpr int eights = keys_per_step / 8;
constexpr int key_steps = (depth + 15) / 16;
constexpr int value_steps = (value_depth + 15) / 16;
// Eight more than a row needs, which spreads the rows over the banks.
constexpr int key_pitch = key_steps * 16 + 8;
constexpr int value_pitch = value_steps * 16 + 8;
// Beside a large result there are no registers for the queries, so each step reads them from shared memory again.
constexpr bool holds_queries = slabs * (4 * key_steps + 8 * value_steps) <= 144;
constexpr float log2_e = 1.44269504F;

/// Starts to copy Rows rows of Width elements; those from `count` on, and the padding of each, become zeros.
template <int Rows, int Width, int Pitch>
INLINE void fetch(Stored* to, const Stored* from, int64 stride, int count) {
  // A thread keeps to one column, so that its addresses advance by additions.
  constexpr int chunks = (Pitch - 8) / 8;
  constexpr int at_once = 32 * warps / chunks;
  const int own_row = threadIdx.x / chunks;
  const int column = threadIdx.x % chunks * 8;
  const bool has_column = Width == 8 * chunks || column < Width;
  if (at_once * chunks != 32 * warps && own_row >= at_once) return;
  to += own_row * Pitch + column;
  const auto copy = [&](bool has_all_rows) {
    const Stored* next = from + own_row * stride + (has_column ? column : 0);
#pragma unroll
    for (int row = 0; row < Rows; row += at_once, next += at_once * stride) {
      if (row + at_once > Rows && row + own_row >= Rows) break;
      const bool has_row = has_all_rows || row + own_row < count;
      copy_later<16>(to + row * Pitch, has_row ? next : from, has_row && has_column);
    }
  };
  count >= Rows ? copy(true) : copy(false);
}

/// A thread's share of 16 queries, in the layout of mma.cuh. Its two rows are their `halves`.
struct Slab {
  /// Makes weights of a step's scores, and brings the earlier steps' sums to the same scale.
  INLINE void soften(float (&scores)[eights][4], float to_exponent) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = largest[half];
#pragma unroll
      for (int i = 0; i < 2 * eights; ++i) top = fmaxf(top, scores[i / 2][2 * half + i % 2]);
      top = reduce_across<4>(top, [](float a, float b) { return fmaxf(a, b); });
      const float base = top == -infinity() ? 0 : top;
      const float shrink = power_of_two((largest[half] - base) * to_exponent);
      largest[half] = top;
      total[half] *= shrink;
#pragma unroll
      for (int i = 0; i < 4 * value_steps; ++i) result[i / 2][2 * half + i % 2] *= shrink;
#pragma unroll
      for (int i = 0; i < 2 * eights; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        // A mask's huge numbers must cancel before they are multiplied.
        score = power_of_two(has_mask ? (score - base) * to_exponent : fmaf(score, to_exponent, -base * to_exponent));
        total[half] += score;
      }
    }
  }

  float result[2 * value_steps][4] = {};
  float largest[2] = {-infinity(), -infinity()};
  float total[2] = {};
};

extern "C" __global__ void __launch_bounds__(32 * warps)
    attention(Late<const Stored> late_q, Late<const Stored> late_k, Late<const Stored> late_v,
              Late<const int2> late_spans, Late<Result::Stored> late_out, int queries, int keys, int heads,
              int heads_per_group, float scale, int64 q_batch, int64 q_row, int64 q_head, int64 k_batch, int64 k_row,
              int64 k_head, int64 v_batch, int64 v_row, int64 v_head, int64 spans_batch,
              float output_factor GENERATED_PARAMETERS) {
  extern __shared__ __align__(16) Stored shared[];
  constexpr int block_rows = 16 * slabs * warps;
  Stored* const key_tiles = shared;
  Stored* const value_tiles = key_tiles + buffers * keys_per_step * key_pitch;
  Stored* const query_tile = value_tiles + buffers * keys_per_step * value_pitch;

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
  const int warp_row = first_row + warp * 16 * slabs;
  const int own_row = warp_row + lane / 4;  // and every eighth below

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
  const RowSpans visible[2] = {{spans, own_row, queries, keys}, {spans, own_row + (slabs - 1) * 16, queries, keys}};
  const bool is_plain = has_spans ? visible[0].common.is_plain && visible[slabs - 1].common.is_plain : !has_mask;
  const auto end_of = [&](int slab) { return max(visible[slab].rows[0].end, visible[slab].rows[1].end); };
  const int warp_end = warp_max(max(end_of(0), end_of(slabs - 1)));
  const auto buffer_of = [](int first_key) { return first_key & ((buffers - 1) * keys_per_step); };
  const auto fetch_step = [&](int first_key) {
    if (first_key < end_key) {
      const int buffer = buffer_of(first_key);
      fetch<keys_per_step, depth, key_pitch>(key_tiles + buffer * key_pitch, k + first_key * k_row, k_row,
                                             keys - first_key);
      fetch<keys_per_step, value_depth, value_pitch>(value_tiles + buffer * value_pitch, v + first_key * v_row, v_row,
                                                     keys - first_key);
    }
    commit_copies();
  };
  if (end_key > 0) fetch<block_rows, depth, key_pitch>(query_tile, q, q_row, queries - first_row);
  if constexpr (buffers == 2) fetch_step(start_key);

  unsigned query[slabs][key_steps][4];
  const auto load_query = [&](int step) {
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) {
      load_matrices(query[slab][step],
                    query_tile + ((warp * slabs + slab) * 16 + lane % 16) * key_pitch + step * 16 + lane / 16 * 8);
    }
  };
  Slab own[slabs];
  // Without a mask the scale, which the host makes sure is positive, goes into the exponent's factor.
  const float to_exponent = is_plain ? scale * log2_e : log2_e;

  for (int first_key = start_key; first_key < end_key; first_key += keys_per_step) {
    if constexpr (buffers == 1) fetch_step(first_key);
    const auto key_of = [&](int tile, int i) { return first_key + tile * 8 + lane % 4 * 2 + i % 2; };
    float2 added[eights][2];
    const auto load_mask = [&](int slab) {
#pragma unroll
      for (int i = 0; i < 2 * eights; ++i) {
        const unsigned key = min(key_of(i % eights, 0), keys - 1);
        added[i % eights][i / eights] =
            mask_at(batch, head, min(own_row + slab * 16 + i / eights * 8, queries - 1), key / 8, key % 8 / 2);
      }
    };
    if (slabs == 1 && !is_plain) load_mask(0);
    await_copies<0>();
    __syncthreads();
    // All warps have now left the other buffer.
    if constexpr (buffers == 2) fetch_step(first_key + keys_per_step);
    if (holds_queries && first_key == start_key) {
#pragma unroll
      for (int step = 0; step < key_steps; ++step) load_query(step);
    }
    // The keys of this step that some query of this warp sees. One slab, which is for short sequences, stops there.
    const int live = warp_end - first_key;
    if (warp_row < queries && live > 0) {
      const int buffer = buffer_of(first_key);
      const Stored* const own_keys = key_tiles + (buffer + lane / 16 * 8 + lane % 8) * key_pitch + lane / 8 % 2 * 8;
      const Stored* const own_values = value_tiles + (buffer + lane % 16) * value_pitch + lane / 16 * 8;
      float scores[slabs][eights][4] = {};
      const auto multiply_keys = [&](int part, int step) {
        unsigned key[4];
        load_matrices(key, own_keys + (part * key_pitch + step) * 16);
#pragma unroll
        for (int i = 0; i < 2 * slabs; ++i)
          multiply_fragments(Type{}, scores[i / 2][2 * part + i % 2], query[i / 2][step], key[i % 2 * 2],
                             key[i % 2 * 2 + 1]);
      };
      if constexpr (holds_queries && slabs == 1) {
#pragma unroll
        for (int part = 0; part < eights / 2; ++part) {
          if (part * 16 >= live) break;
#pragma unroll
          for (int step = 0; step < key_steps; ++step) multiply_keys(part, step);
        }
      } else {
#pragma unroll
        for (int step = 0; step < key_steps; ++step) {
          if constexpr (!holds_queries) load_query(step);
#pragma unroll
          for (int part = 0; part < eights / 2; ++part) multiply_keys(part, step);
        }
      }

#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) {
        const auto score = [&](int i) -> float& { return scores[slab][i / 4][i % 4]; };
#pragma unroll
        for (int i = 0; i < 4 * eights; ++i) score(i) = capped(score(i));
        if (!is_plain) {
          if constexpr (slabs > 1) load_mask(slab);
#pragma unroll
          for (int i = 0; i < 4 * eights; ++i) {
            const float2 pair = added[i / 4][i % 4 / 2];
            score(i) = with_mask(score(i), scale, i % 2 == 0 ? pair.x : pair.y);
          }
        }
        if (!visible[slab].sees_all(first_key, keys_per_step)) {
#pragma unroll
          for (int i = 0; i < 4 * eights; ++i) {
            if (!visible[slab].sees(i % 4 / 2, key_of(i / 4, i))) score(i) = -infinity();
          }
        }
      }
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) own[slab].soften(scores[slab], to_exponent);

#pragma unroll
      for (int part = 0; part < eights / 2; ++part) {
        if (slabs == 1 && part * 16 >= live) break;
        unsigned weights[slabs][4];
#pragma unroll
        for (int i = 0; i < 4 * slabs; ++i) {
          const float* pair = &scores[i / 4][2 * part + i % 4 / 2][i % 2 * 2];
          weights[i / 4][i % 4] = Type::encode_pair(pair[0], pair[1]);
        }
#pragma unroll
        for (int step = 0; step < value_steps; ++step) {
          unsigned value[4];
          load_transposed(value, own_values + (part * value_pitch + step) * 16);
#pragma unroll
          for (int i = 0; i < 2 * slabs; ++i)
            multiply_fragments(Type{}, own[i / 2].result[2 * step + i % 2], weights[i / 2], value[i % 2 * 2],
                               value[i % 2 * 2 + 1]);
        }
      }
    }
    if (buffers == 1 && first_key + keys_per_step < end_key) __syncthreads();
  }

#pragma unroll
  for (int part = 0; part < 2 * slabs; ++part) {
    const Slab& slab = own[part / 2];
    const int half = part % 2;
    const float sum = reduce_across<4>(slab.total[half], [](float a, float b) { return a + b; });
    const float factor = sum == 0 && (zero_empty_rows || keys == 0) ? 0 : output_factor / sum;
    const int row = own_row + part * 8;
    if (row >= queries) continue;
    Result::Stored* const to = out + ((batch * queries + row) * heads + head) * value_depth + lane % 4 * 2;
#pragma unroll
    for (int tile = 0; tile < value_depth / 8; ++tile) {
      const auto value = [&](int i) {
        return zero_nan_rows && sum != sum ? 0 : slab.result[tile][2 * half + i] * factor;
      };
      store_rounded<Result, 2>(to + tile * 8, {value(0), value(1)});
    }
  }
}
