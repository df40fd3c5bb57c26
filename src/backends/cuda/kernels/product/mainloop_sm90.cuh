// Matrix product and implicit-GEMM convolution with packed weights, on Hopper's wgmma.
//
// One thread feeds a ring of stages, each 128 bytes of the depth, through TMA. It starts on the weights before the
// kernel waits for its predecessor. Warpgroups multiply; each of their warps has 16 of every 64 rows.
//
// The includer defines what scheduler.cuh and epilogue.cuh need, Input, multiply(), and these constants:
//   block_depth             elements in 128 bytes of the operands
//   steps                   how many of a block's four 32-byte steps hold data
//   row_bytes               of the input in a stage: 32, 64 or 128, as those steps need
//   groups                  warpgroups that multiply
//   ping_pong               the groups take tiles in turn, so that one's stores overlap the other's products
//   can_split               a cluster may share the depth of a tile (split-K)
//   can_pair                or else the weights of two tiles
//   resident                blocks that must fit on one multiprocessor
//   has_producer_group      the feeding thread has a whole warpgroup, which gives its registers to the others
//   axes                    of a convolution's space: 2 or 3; 0 for a matrix
//   groups_apart            its images are the last of those axes, and its groups take their place
//   halo_taps, halo_step    a stage's pixels serve so many taps along x, which are so many pixels apart; see below
//
// With a halo, the rows of a tile are consecutive pixels of the padded image, and a stage has a few more. Each tap
// along x multiplies the same stage from a later row, so the image is fetched once for all. The rows whose windows
// would run past the end of a line are not stored:
//
//   pixels   _ a b c d _ _ e f g h _       tap 0 starts at the first, tap 1 at a, tap 2 at b
//   rows     0 1 2 3 . . 4 5 6 7 . .
#include "product/epilogue.cuh"
#include "product/feeder_sm90.cuh"

static_assert(tile_rows == 64 * slabs * (ping_pong ? 1 : groups) && tile_columns == columns);

/// Split-K. Each run of eight rows has an owner in the cluster, to which all blocks send their totals, and which adds
/// them in the order of their ranks. The owner's `barrier` counts the bytes as they land, so nothing needs a fence.
template <class Ending>
INLINE void add_shares(Ending& ending, const char* inbox, unsigned barrier, int warp, int split_shift, int rank) {
  const auto owner = [&](int part) { return (warp * 2 + part) & ((1 << split_shift) - 1); };
  const auto slot = [&](int from, int part) {
    const int lane = threadIdx.x % 32;
    return (((from * 8 * groups + warp * 2 + part) >> split_shift) * runs * 2 * 32 + lane) * 16;
  };
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const unsigned to = in_block(shared_address(inbox), owner(part)) + slot(rank, part);
    const unsigned its_barrier = in_block(barrier, owner(part));
#pragma unroll
    for (int quarter = 0; quarter < runs * 2; ++quarter) {
      const auto value = [&](int i) { return ending.total(part, quarter / 2, quarter % 2 * 4 + i); };
      send_to_block(to + quarter * 512, {value(0), value(1), value(2), value(3)}, its_barrier);
    }
  }
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    if (owner(part) != rank) continue;
    barrier_wait(barrier, 0);
#pragma unroll
    for (int i = 0; i < runs * 8; ++i) ending.total(part, i / 8, i % 8) = 0;
#pragma unroll 1
    for (int pair = 0; pair < 1 << split_shift; pair += 2) {
#pragma unroll
      for (int i = 0; i < runs * 4; ++i) {
        const int quarter = i % (runs * 2);
        const char* const values = inbox + slot(pair + i / (runs * 2), part) + quarter * 512;
        const auto four = load_vector<4>(reinterpret_cast<const float*>(values));
#pragma unroll
        for (int j = 0; j < 4; ++j) ending.total(part, quarter / 2, quarter % 2 * 4 + j) += four.at[j];
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(128 * groups + (has_producer_group ? 128 : 32), resident)
    product(const __grid_constant__ TensorMap input, const TmaParams p, Input<1, char> packed,
            Input<2, BiasType::Stored> bias_input, Late<const ResidualType::Stored> late_residual,
            Input<4, float> scale_input, Late<Stored> late_out, Late<const float2> late_moments,
            InputOf<true, BiasType::Stored> gain, Late<float2> late_new_moments,
            Late<Reports> overflow_reports GENERATED_PARAMETERS) {
  extern __shared__ __align__(1024) char shared[];
  char* const scratch = shared + p.stages * stage_bytes + barrier_bytes;
  const int warp = same_in_warp(threadIdx.x / 32);
  const int lane = threadIdx.x % 32;
  Cursor cursor(same_in_warp(shared_address(shared)), p.stages);
  Predecessor predecessor;

  const int split_shift = can_split ? p.split_shift : 0;
  const int split = 1 << split_shift;
  const int pair = can_pair ? p.pair : 1;
  const int cluster_shift = split_shift + pair - 1;
  const int rank = blockIdx.x & ((1 << cluster_shift) - 1);
  const int first_tile = blockIdx.x >> cluster_shift;
  const int tile_step = gridDim.x >> cluster_shift;
  const int tiles = p.tiles_down * p.tiles_across;
  const int first_block = split > 1 ? rank * p.depth >> split_shift : 0;
  const int blocks = (split > 1 ? (rank + 1) * p.depth >> split_shift : p.depth) - first_block;
  const auto corner = [&](int tile) { return corner_of<false>(p, tile, pair, rank); };

  // A warp makes barriers one at a time, so two share each row.
  if (warp == 4 * groups) {
    if (is_elected()) prefetch_map(input);
  } else if (warp < 4 && is_elected()) {
    const unsigned row = warp < 2 ? cursor.full() : cursor.empty();
    const unsigned arrivals = warp < 2 ? 1 : 4 * (ping_pong ? 1 : groups) * pair;
#pragma unroll 1
    for (int first = (warp & 1) * 4; first <= p.stages; first += 8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) barrier_init(row + 8 * (first + i), arrivals);
    }
    publish_barriers();
  }
  __syncthreads();
  if (split > 1 && threadIdx.x == 0) barrier_expect(cursor.inbox(), tile_rows * columns * 4);
  if (cluster_shift > 0) cluster_meet();

  if (warp >= 4 * groups) {
    if constexpr (has_producer_group) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp != 4 * groups || !is_elected()) return;
    int ahead = min(p.stages, blocks);               // stages that get their weights before the wait
    int unfilled = p.holds ? p.stages : 0x7fffffff;  // before the weights are all there
#pragma unroll 1
    for (int tile = first_tile; tile < tiles; tile += tile_step) {
      const Corner at = corner(tile);
      WeightFeeder weights(p, packed.as_soon_as_safe(predecessor), at, first_block, pair > 1 ? rank : 0);
      Cursor early = cursor;
#pragma unroll 1
      for (int i = 0; i < ahead; ++i, early.advance()) weights.feed(early);
      InputFeeder inputs(p, input, at, first_block);
      const Waited waited = predecessor.await();
#pragma unroll 1
      for (int i = 0; i < ahead; ++i, cursor.advance()) inputs.feed(waited, cursor);
      if (tile == first_tile) release_successor();
      const bool has_weights = unfilled <= 0;
#pragma unroll 1
      for (int i = ahead; i < blocks; ++i, cursor.advance()) {
        barrier_wait(cursor.empty(), cursor.parity() ^ 1);
        has_weights ? barrier_expect(cursor.full(), input_bytes) : weights.feed(cursor);
        inputs.feed(waited, cursor);
      }
      unfilled -= p.holds ? blocks : 0;
      ahead = 0;
    }
    // The block must stay for as long as the other of its pair arrives on its barriers.
#pragma unroll 1
    for (int i = 0; pair > 1 && i < p.stages; ++i, cursor.advance()) barrier_wait(cursor.empty(), cursor.parity() ^ 1);
    // Other blocks write where its copies did, after this barrier.
    if (groups > 1 && split > 1) cluster_meet();
    return;
  }

  if constexpr (has_producer_group) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  const int group = warp / 4;
  const int group_row = ping_pong ? 0 : group * 64 * slabs;
  // Lane 0 tells the first block of a pair that a stage is free, and lane 1 the second.
  const unsigned to_feeder = pair > 1 ? in_block(cursor.data(), lane % 2) - cursor.data() : 0;
  const auto release = [&](unsigned barrier, bool wanted) {
    barrier_arrive_if(wanted && lane < pair, barrier + to_feeder);
  };
  int span = holds_moments ? 0 : 1;
  if (ping_pong && group == 1) cursor.skip(blocks, p.stages, p.by_stages);
  for (int tile = first_tile + (ping_pong ? group * tile_step : 0); tile < tiles;
       tile += (ping_pong ? 2 : 1) * tile_step) {
    const Corner at = corner(tile);
    // Of a slab's 64 rows:   warp 0   warp 1   warp 2   warp 3        of a warp's 16:   even part   odd part
    //                        0..15    16..31   32..47   48..63                          lane / 4    lane / 4 + 8
    const auto row_of = [&](int part) {
      const int row = top_of(p, at) + group_row + part / 2 * 64 + warp % 4 * 16 + part % 2 * 8 + lane / 4;
      if constexpr (halo_taps == 1) return row < at.y ? p.height : row;
      const int line = quotient(row, p.x.by_positions);
      const int x = row - line * p.x.positions;
      return x < p.line_width ? line * p.line_width + x : p.height;
    };
    const auto is_mine = [&](int part) { return split == 1 || ((warp * 2 + part) & (split - 1)) == rank; };

    const BiasType::Stored* const bias = bias_input.as_soon_as_safe(predecessor);
    const float* const scale = scale_input.as_soon_as_safe(predecessor);
    Epilogue ending(p, at.x, at.end, row_of);
    Sums sums;
    ending.start(sums, bias, scale, first_block == 0);
    if constexpr (has_norm && early_columns) ending.load_columns(bias, gain.early(), first_block == 0);
    const Waited waited = predecessor.await();
    const ResidualType::Stored* const residual = late_residual.after(waited);
    Stored* const out = late_out.after(waited);
    GENERATED_FUNCTION;

    if constexpr (has_norm) {
      // For large tiles the traffic from the L2 cache counts, and not the wait for one more load.
      if (holds_moments && span == 0) span = late_moments.after(waited)->x;
#pragma unroll
      for (int part = 0; part < parts; ++part) ending.load_moments(late_moments.after(waited), part, span);
    }
    PREFETCH_EXTRAS(ending);
    if constexpr (has_residual && early_residual) {
#pragma unroll
      for (int part = 0; part < parts; ++part) ending.load_residual(residual, part, is_mine(part));
    } else if constexpr (has_residual) {
      ending.prefetch(residual, p.residual_pitch);
    }
    if constexpr (has_norm && !holds_moments) {
#pragma unroll
      for (int part = 0; part < parts; ++part) ending.join_moments(part, span);
    }

    if (ping_pong && tile != first_tile) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
#pragma unroll
    for (auto& slab : sums) pin(slab);
    unsigned previous = 0;
    // With a path around the loop, the assembler would wait for each product before it starts the next.
    int block = 0;
#pragma unroll 1
    do {
      const unsigned a = matrix_start(cursor.data() + group_row * row_bytes);
      const unsigned b = matrix_start(cursor.data() + weight_offset);
      barrier_wait(cursor.full(), cursor.parity());
      begin_products();
#pragma unroll
      for (int i = 0; i < halo_taps * steps; ++i) {
        // Descriptors count in 16 bytes.
        const int tap = i / steps;
        const int step = i % steps * 2;
#pragma unroll
        for (int slab = 0; slab < slabs; ++slab) {
          multiply(sums[slab], matrix_from<row_bytes>(a + (slab * 64 + tap * halo_step) * (row_bytes / 16) + step),
                   matrix_from(b + tap * (weight_bytes / 16) + step));
        }
      }
      commit_products();
      await_products<1>();
      release(previous, block != 0);
      previous = cursor.empty();
      cursor.advance();
    } while (++block < blocks);
    if constexpr (ping_pong) {
      if (tile + tile_step < tiles) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
      cursor.skip(blocks, p.stages, p.by_stages);
    }
    if constexpr (has_norm && !early_columns) ending.load_columns(bias, gain.early(), first_block == 0);
    if constexpr (has_norm && holds_moments) {
#pragma unroll
      for (int part = 0; part < parts; ++part) ending.join_moments(part, span);
    }
    await_products<0>();
#pragma unroll
    for (auto& slab : sums) pin(slab);
    release(previous, true);

    ending.take(sums, bias, scale, !can_split || first_block == 0);
    if (can_split && split > 1) {
      // The sums of two groups go where the ring was, once all blocks have finished with theirs.
      if (groups > 1) cluster_meet();
      add_shares(ending, groups == 1 ? scratch : shared, cursor.inbox(), warp, split_shift, rank);
    }
    Stored* const staged = reinterpret_cast<Stored*>(scratch) + warp * 8 * staged_width;
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      if (is_mine(part)) ending.store(part, residual, epilogue, out, staged);
    }
    if constexpr (stores_moments) ending.store_moments(late_new_moments.after(waited), is_mine);
    ending.report_overflows(overflow_reports.after(waited), is_mine);
  }
}
