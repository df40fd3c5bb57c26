// Attention in 16 bits on Hopper. Each warpgroup has 64 queries and walks over the keys with a running softmax, which
// it computes while the tensor cores apply the weights of the step before. So stage i of the ring holds the keys of
// step i and the values of step i - 1; the last warp to leave a stage has it filled again. A cluster can share out the
// keys. A `persistent` block, which does not, takes several tiles of queries, and fetches the
// next while it finishes one.
//
// The includer defines what attention.cuh needs, and multiply(), multiply_held(), and the constants groups, step_keys,
// row_bytes, most_stages, persistent, skips, is_uneven (later queries see more keys), ping_pong (the groups take turns
// at the tensor cores) and resident (blocks that must fit on one multiprocessor).
#include "attention_mask.cuh"
#include "hopper.cuh"

using Stored = Type::Stored;

constexpr int block_rows = 64 * groups;
// Tiles are cut into panels of 64 columns, or are one narrower panel.
constexpr int key_panels = (depth + 63) / 64;
constexpr int value_panels = (value_depth + 63) / 64;
constexpr int panel_columns = value_panels > 1 ? 64 : value_depth;
constexpr int query_panel_bytes = block_rows * row_bytes;
constexpr int panel_bytes = step_keys * row_bytes;
constexpr int query_bytes = (key_panels > value_panels ? key_panels : value_panels) * query_panel_bytes;
constexpr int stage_bytes = (key_panels + value_panels) * panel_bytes;
constexpr int score_count = step_keys / 2;
constexpr float log2_e = 1.44269504F;

template <bool Value>
struct Flag {
  static constexpr bool value = Value;
};

extern "C" __global__ void __launch_bounds__(128 * groups, resident)
    attention(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
              const __grid_constant__ TensorMap v, Late<const int2> late_spans, Late<Result::Stored> late_out,
              int queries, int keys, int heads, int line_length, float scale, int64 spans_batch, int stages, int split,
              int tiles, int ring_offset, int barrier_offset, int backwards, Divisor by_split, Divisor by_line,
              Divisor by_heads, Divisor by_heads_per_group, float output_factor GENERATED_PARAMETERS) {
  extern __shared__ __align__(1024) char shared[];
  const unsigned ring = shared_address(shared) + ring_offset;
  const unsigned full = shared_address(shared) + barrier_offset;
  unsigned* const departures = reinterpret_cast<unsigned*>(shared + barrier_offset + 8 * most_stages);
  const int warp = same_in_warp(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;

  if (persistent) split = 1;
  const int first_tile = persistent ? blockIdx.x : quotient(blockIdx.x, by_split);
  const int rank = blockIdx.x - first_tile * split;
  const int tile_step = gridDim.x;
  const int row_blocks = (queries + block_rows - 1) / block_rows;
  struct Place {
    int first_row;
    int head;
    int batch;
    int key_head;
  };
  const auto place_of = [&](int tile) {
    if (backwards && !is_uneven) tile = tiles - 1 - tile;
    // Under a causal mask the last queries have the most to do, so they start first.
    const int line = quotient(tile, by_line);
    const int place = tile - line * line_length;
    const int pair = is_uneven ? place : line;
    const int batch = quotient(pair, by_heads);
    const int head = pair - batch * heads;
    return Place{(is_uneven ? row_blocks - 1 - line : place) * block_rows, head, batch,
                 quotient(head, by_heads_per_group)};
  };
  // Blocks take their tiles in rounds, every other one from the far end, which evens out tiles that grow shorter.
  const auto tile_of = [&](int round) {
    return round * tile_step + (round % 2 == 0 ? first_tile : tile_step - 1 - first_tile);
  };
  struct Work {
    Place place;
    int start_key;
    int steps;  // -1 for no tile
  };
  const auto share_out = [&](Place place, int first, int end) {
    const int all_steps = (max(end - first, 0) + step_keys - 1) / step_keys;
    // A fill is never more than one tile ahead, as the ring has no more stages than a tile uses. So two buffers of
    // queries are enough.
    if (persistent) return Work{place, first, max(all_steps, stages - 1)};
    const int first_step = quotient(rank * all_steps, by_split);
    return Work{place, first + first_step * step_keys, quotient((rank + 1) * all_steps, by_split) - first_step};
  };
  const auto unskipped = [&](Place place) {
    return share_out(place, 0, causal ? min(keys, place.first_row + block_rows + keys - queries) : keys);
  };
  Work work = unskipped(place_of(first_tile));
  Work next = {work.place, 0, -1};
  const Place& place = work.place;
  const int& steps = work.steps;
  int buffer = 0;
  const auto fill = [&](Waited waited, int stage, int step) {
    const bool is_next = persistent && step > work.steps;
    if (is_next) step -= work.steps + 1;
    const auto [own, start_key, steps] = is_next ? next : work;
    const auto [first_row, head, batch, key_head] = own;
    const unsigned query_tile = shared_address(shared) + (buffer ^ is_next) * query_bytes;
    const unsigned barrier = full + 8 * stage;
    const unsigned to = ring + stage * stage_bytes;
    const int first_key = start_key + step * step_keys;
    barrier_expect(barrier, (step < steps ? key_panels * panel_bytes : 0) +
                                (step > 0 ? value_panels * panel_bytes : key_panels * query_panel_bytes));
#pragma unroll
    for (int panel = 0; panel < key_panels; ++panel) {
      if (step == 0)
        copy_tile(waited, query_tile + panel * query_panel_bytes, q, panel * 64, first_row, head, batch, barrier);
      if (step < steps) copy_tile(waited, to + panel * panel_bytes, k, panel * 64, first_key, key_head, batch, barrier);
    }
#pragma unroll
    for (int panel = 0; panel < value_panels && step > 0; ++panel) {
      copy_tile(waited, to + (key_panels + panel) * panel_bytes, v, panel * 64, first_key - step_keys, key_head, batch,
                barrier);
    }
  };
  if (threadIdx.x < most_stages) departures[threadIdx.x] = 0;
  if (warp == 2 && is_elected()) {
#pragma unroll
    for (int i = 0; i < most_stages; ++i) barrier_init(full + 8 * i, 1);
    publish_barriers();
  }
  if (warp == 1 && is_elected()) {
    prefetch_map(q);
    prefetch_map(k);
    prefetch_map(v);
  }
  __syncthreads();
  const Waited waited = begin_kernel();
  auto* spans = late_spans.after(waited);
  auto* out = late_out.after(waited);
  GENERATED_FUNCTION;
  const auto work_at = [&](Place at) {
    if constexpr (!skips) return unskipped(at);
    const Span seen = keys_of_block<block_rows>(spans + at.batch * spans_batch, at.first_row, queries, keys);
    return share_out(at, seen.first, seen.end);
  };
  if constexpr (skips) work = work_at(place);
  if (steps > 0 && is_elected()) {
#pragma unroll 1
    for (int step = warp; step < min(stages, steps + 1); step += 4 * groups) fill(waited, step, step);
  }
  __syncwarp();

  const auto take_turn = [&] {
    if (ping_pong) asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory");
  };
  const auto pass_turn = [&] {
    if (ping_pong) asm volatile("bar.arrive %0, 256;" ::"r"(1 + (warp / 4 + 1) % groups) : "memory");
  };
  if (warp / 4 == groups - 1) pass_turn();

  int stage = 0;
  unsigned parity = 0;
  int earlier_stage = 0;
  const auto advance = [&] {
    earlier_stage = stage;
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  };
  // Leaves the stage before, which served that step. A fill takes hundreds of cycles and falls to the slowest warp, so
  // it belongs where the tensor cores have work.
  const auto leave_stage = [&](int step) {
    constexpr unsigned last = 4 * groups - 1;
    const bool is_needed = step + stages <= steps || next.steps >= 0;
    if (is_needed && is_elected() && atomicInc(departures + earlier_stage, last) == last) {
      fill(waited, earlier_stage, step + stages);
    }
    __syncwarp();
  };

  for (int round = 1;; ++round, buffer ^= 1, work = next) {
    char* const own_queries = shared + buffer * query_bytes;
    const int warp_row = place.first_row + warp * 16;
    const int own_row = warp_row + lane / 4;  // and the one eight below
    float result[value_panels][panel_columns / 2] = {};
    float largest[2] = {-infinity(), -infinity()};
    float total[2] = {};
    float shrink[2] = {1, 1};
    bool rescales = false;  // the results by `shrink`, after this step
    float scores[score_count];
    unsigned weights[step_keys / 16][4];
    // Without a mask the scale, which the host makes sure is positive, goes into the exponent's factor.
    const RowSpans visible(spans + place.batch * spans_batch, own_row, queries, keys);
    const bool is_plain = has_spans ? visible.common.is_plain : !has_mask;
    const float to_exponent = is_plain ? scale * log2_e : log2_e;

    const auto start_scores = [&](int stage) {
      const unsigned a = matrix_start(shared_address(own_queries) + warp / 4 * 64 * row_bytes);
      const unsigned b = matrix_start(ring + stage * stage_bytes);
#pragma unroll
      for (int i = 0; i < (depth + 15) / 16; ++i) {
        multiply(scores, matrix_from<row_bytes>(a + i / 4 * (query_panel_bytes / 16) + i % 4 * 2),
                 matrix_from<row_bytes>(b + i / 4 * (panel_bytes / 16) + i % 4 * 2), i > 0);
      }
      commit_products();
    };
    const auto start_values = [&](int stage) {
      const unsigned b = matrix_start(ring + stage * stage_bytes + key_panels * panel_bytes);
#pragma unroll
      for (int i = 0; i < step_keys / 16 * value_panels; ++i) {
        const int panel = i % value_panels;
        multiply_held(result[panel], weights[i / value_panels],
                      matrix_from<row_bytes>(b + panel * (panel_bytes / 16) + i / value_panels * row_bytes));
      }
      commit_products();
    };
    const auto pin_values = [&] {
#pragma unroll
      for (auto& panel : result) pin(panel);
#pragma unroll
      for (auto& part : weights) pin(part);
    };
    // Turns the scores into weights, in place. At an edge, some keys are not seen.
    const auto softmax_of = [&](int first_key, auto at_edge, auto adds) {
      const int own_key = first_key + lane % 4 * 2;
      float own_tops[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float tops[2] = {largest[half], largest[half]};
#pragma unroll
        for (int run = 0; run < step_keys / 8; ++run) {
          float2 added{};
          if constexpr (adds.value) {
            // Away from the edge, the addresses of all runs differ by constants.
            const unsigned key = min(own_key + run * 8, keys - 1);
            added = mask_at(place.batch, place.head, min(own_row + half * 8, queries - 1),
                            at_edge.value ? key / 8 : (first_key >> 3) + run, at_edge.value ? key % 8 / 2 : lane % 4);
          }
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            float& score = scores[run * 4 + half * 2 + i];
            score = adds.value ? with_mask(capped(score), scale, i == 0 ? added.x : added.y) : capped(score);
            if (at_edge.value && !visible.sees(half, own_key + run * 8 + i)) score = -infinity();
            tops[i] = fmaxf(tops[i], score);
          }
        }
        own_tops[half] = fmaxf(tops[0], tops[1]);
      }
      // Weights may grow to 256 before the sums are rescaled, which makes that rare.
      const auto outgrows = [&](float top, int half) { return (top - largest[half]) * to_exponent > 8; };
      rescales = __any_sync(~0U, outgrows(own_tops[0], 0) || outgrows(own_tops[1], 1));
      if (rescales) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float top = reduce_across<4>(own_tops[half], [](float a, float b) { return fmaxf(a, b); });
          shrink[half] = outgrows(top, half) ? power_of_two((largest[half] - top) * to_exponent) : 1;
          if (outgrows(top, half)) largest[half] = top;
          total[half] *= shrink[half];
        }
      }
      float bases[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) bases[half] = largest[half] == -infinity() ? 0 : largest[half];
      // A mask's huge numbers must cancel before they are multiplied.
      if (adds.value && __any_sync(~0U, fmaxf(fabsf(bases[0]), fabsf(bases[1])) > 256)) {
#pragma unroll
        for (int i = 0; i < score_count; ++i) scores[i] -= bases[i % 4 / 2];
        bases[0] = bases[1] = 0;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < score_count / 2; ++i) {
          float& score = scores[i / 2 * 4 + half * 2 + i % 2];
          score = power_of_two(fmaf(score, to_exponent, -bases[half] * to_exponent));
          total[half] += score;
        }
      }
    };
    const auto softmax = [&](int step) {
      pin(scores);
      const int first_key = work.start_key + step * step_keys;
      if (warp_row >= queries) return;
      const bool at_edge = !visible.sees_all(first_key, step_keys);
      if (is_plain) {
        at_edge ? softmax_of(first_key, Flag<true>{}, Flag<false>{})
                : softmax_of(first_key, Flag<false>{}, Flag<false>{});
      } else if (at_edge || has_spans) {
        softmax_of(first_key, Flag<true>{}, Flag<has_mask>{});
      } else {
        softmax_of(first_key, Flag<false>{}, Flag<has_mask>{});
      }
    };
    // Rounds the weights, and waits for the next stage.
    const auto move_on = [&] {
      advance();
#pragma unroll
      for (int i = 0; i < score_count / 2; ++i)
        weights[i / 4][i % 4] = Type::encode_pair(scores[2 * i], scores[2 * i + 1]);
      barrier_wait(full + 8 * stage, parity);
      pin_values();
      begin_products();
    };

    if (steps > 0) {
      barrier_wait(full + 8 * stage, parity);
      begin_products();
      start_scores(stage);
      if (persistent) next = tile_of(round) < tiles ? work_at(place_of(tile_of(round))) : Work{place, 0, -1};
      await_products<0>();
      softmax(0);
#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        move_on();
        take_turn();
        start_scores(stage);
        leave_stage(step - 1);
        start_values(stage);
        pass_turn();
        await_products<1>();
        softmax(step);
        await_products<0>();
        pin_values();
        if (!rescales) continue;
#pragma unroll
        for (int i = 0; i < value_panels * panel_columns / 2; ++i) {
          result[i / (panel_columns / 2)][i % (panel_columns / 2)] *= shrink[i % 4 / 2];
        }
      }
      move_on();
      start_values(stage);
      leave_stage(steps - 1);
      await_products<0>();
      pin_values();
      advance();
      leave_stage(steps);
    }

    constexpr int quads = value_depth / 8;  // of results in each thread
    const auto quad_of = [&](int quad, int i) -> float& { return result[quad / 8][quad % 8 * 4 + i]; };
    const bool is_owner = persistent || warp - quotient(warp, by_split) * split == rank;
    if (split > 1) {
      // Each block leaves its state where the ring was, and each warp's rows are merged by one block, in rank order.
      __syncthreads();
      float4* const state = reinterpret_cast<float4*>(shared + ring_offset) + threadIdx.x;
      state[0] = {largest[0], largest[1], total[0], total[1]};
#pragma unroll
      for (int quad = 0; quad < quads; ++quad) {
        state[(quad + 1) * 128 * groups] = {quad_of(quad, 0), quad_of(quad, 1), quad_of(quad, 2), quad_of(quad, 3)};
      }
      publish_shared();
      cluster_meet();
      for (int other = 0; other < split && is_owner; ++other) {
        if (other == rank) continue;
        const unsigned from = in_block(shared_address(state), other);
        float4 theirs[quads + 1];
#pragma unroll
        for (int i = 0; i <= quads; ++i) theirs[i] = load_from_block(from + i * 128 * groups * 16);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float their_top = half == 0 ? theirs[0].x : theirs[0].y;
          const float top = fmaxf(largest[half], their_top);
          const float base = top == -infinity() ? 0 : top;
          const float mine = power_of_two((largest[half] - base) * to_exponent);
          const float others = power_of_two((their_top - base) * to_exponent);
          largest[half] = top;
          total[half] = total[half] * mine + (half == 0 ? theirs[0].z : theirs[0].w) * others;
#pragma unroll
          for (int quad = 0; quad < quads; ++quad) {
            const float4 four = theirs[quad + 1];
            quad_of(quad, 2 * half) = quad_of(quad, 2 * half) * mine + (half == 0 ? four.x : four.z) * others;
            quad_of(quad, 2 * half + 1) = quad_of(quad, 2 * half + 1) * mine + (half == 0 ? four.y : four.w) * others;
          }
        }
      }
    }

    if (is_owner && warp_row < queries) {
      // Through the warp's own queries in shared memory, so that it stores 16 bytes at a time.
      const auto staged = [&](int row, int quad) {
        return own_queries + quad / 8 * query_panel_bytes + (warp * 16 + row) * row_bytes +
               (quad % 8 ^ row % 8 / (128 / row_bytes)) * 16;
      };
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = reduce_across<4>(total[half], [](float a, float b) { return a + b; });
        const float factor = sum == 0 && zero_empty_rows ? 0 : __fdividef(1.0F, sum);
#pragma unroll
        for (int quad = 0; quad < quads; ++quad) {
          const unsigned pair =
              Type::encode_pair(quad_of(quad, 2 * half) * factor, quad_of(quad, 2 * half + 1) * factor);
          reinterpret_cast<unsigned*>(staged(half * 8 + lane / 4, quad))[lane % 4] =
              zero_nan_rows && sum != sum ? 0 : pair;
        }
      }
      __syncwarp();
      constexpr int turns = (quads + 1) / 2;
      const auto row_in = [&](int turn) { return (32 * turn + lane) / quads; };
      const auto quad_in = [&](int turn) { return (32 * turn + lane) % quads; };
      Elements<Type, 8> halves[turns];
#pragma unroll
      for (int turn = 0; turn < turns; ++turn)
        halves[turn] =
            Elements<Type, 8>::load(reinterpret_cast<const Stored*>(staged(min(row_in(turn), 15), quad_in(turn))));
      // TMA writes here next. After the stores, the fence would wait for them.
      if (persistent) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      Result::Stored* const corner =
          out + ((static_cast<int64>(place.batch) * queries + warp_row) * heads + place.head) * value_depth;
#pragma unroll
      for (int turn = 0; turn < turns; ++turn) {
        Result::Stored* const to = corner + static_cast<int64>(row_in(turn) * value_depth) * heads + quad_in(turn) * 8;
        const bool is_stored = row_in(turn) < min(queries - warp_row, 16);
        if constexpr (sizeof(Result::Stored) == 1) {
          float steps[8];
#pragma unroll
          for (int i = 0; i < 8; ++i) steps[i] = halves[turn][i] * output_factor;
          if (is_stored) store_rounded<Result>(to, steps);
        } else {
          store_words_if(is_stored, to, halves[turn].raw);
        }
      }
    }
    if (next.steps < 0) break;
  }
  // Others may still be reading this block's state.
  if (split > 1) cluster_meet();
}
