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
//   resident                blocks that must fit on one multiprocessor
//   has_producer_group      the feeding thread has a whole warpgroup, which gives its registers to the others
//   is_volume               a convolution has three spatial axes
//   groups_apart            its images are the last of those axes, and its groups take their place
//   halo_taps, halo_step    a stage's pixels serve so many taps along x, which are so many pixels apart; see below
//
// With a halo, the rows of a tile are consecutive pixels of the padded image, and a stage has a few more. Each tap
// along x multiplies the same stage from a later row, so the image is fetched once for all. The rows whose windows
// would run past the end of a line are not stored:
//
//   pixels   _ a b c d _ _ e f g h _       tap 0 starts at the first, tap 1 at a, tap 2 at b
//   rows     0 1 2 3 . . 4 5 6 7 . .
#include "hopper.cuh"
#include "product/epilogue.cuh"
#include "product/scheduler.cuh"

static_assert(tile_rows == 64 * slabs * (ping_pong ? 1 : groups) && tile_columns == columns);

constexpr int input_bytes = (tile_rows + (halo_taps - 1) * halo_step) * row_bytes;
constexpr int weight_offset = (input_bytes + 1023) / 1024 * 1024;
constexpr int weight_bytes = columns * 128;  // for one tap
constexpr int stage_bytes = weight_offset + halo_taps * weight_bytes;
constexpr int barrier_bytes = 512;

/// A place in the ring.
struct Cursor {
  int stage = 0;
  unsigned parity = 0;

  INLINE void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

/// Split-K. Each run of eight rows has an owner in the cluster, to which all blocks send their totals, and which adds
/// them in the order of their ranks.
template <class Ending>
INLINE void add_shares(Ending& ending, char* inbox, int warp, int split, int rank) {
  const auto owner = [&](int part) { return (warp * 2 + part) & (split - 1); };
  const auto slot = [&](int from, int part) {
    return ((from * 8 * groups + warp * 2 + part) / split * runs * 2 * 32 + static_cast<int>(threadIdx.x % 32)) * 16;
  };
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const unsigned to = in_block(shared_address(inbox), owner(part)) + slot(rank, part);
#pragma unroll
    for (int quarter = 0; quarter < runs * 2; ++quarter) {
      const auto value = [&](int i) { return ending.total(part, quarter / 2, quarter % 2 * 4 + i); };
      asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to + quarter * 512), "f"(value(0)),
                   "f"(value(1)), "f"(value(2)), "f"(value(3))
                   : "memory");
    }
  }
  cluster_sync();
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    if (owner(part) != rank) continue;
#pragma unroll
    for (int i = 0; i < runs * 8; ++i) ending.total(part, i / 8, i % 8) = 0;
#pragma unroll 2
    for (int from = 0; from < split; ++from) {
      const char* values = inbox + slot(from, part);
#pragma unroll
      for (int quarter = 0; quarter < runs * 2; ++quarter) {
        const auto four = load_vector<4>(reinterpret_cast<const float*>(values + quarter * 512));
#pragma unroll
        for (int i = 0; i < 4; ++i) ending.total(part, quarter / 2, quarter % 2 * 4 + i) += four.at[i];
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(128 * groups + (has_producer_group ? 128 : 32), resident)
    product(const __grid_constant__ TensorMap input, const ProductParams p, Input<1, char> packed,
            Input<2, BiasType::Stored> bias_input, Late<const ResidualType::Stored> late_residual,
            Input<4, float> scale_input, Late<Stored> late_out, Late<const float2> late_moments,
            InputOf<true, BiasType::Stored> gain, Late<float2> late_new_moments,
            Late<Reports> overflow_reports GENERATED_PARAMETERS) {
  const int depth = p.depth;
  const int stages = p.stages;
  const int split = can_split ? p.split : 1;
  const int pair = p.pair;
  extern __shared__ __align__(1024) char shared[];
  const unsigned ring = shared_address(shared);
  const unsigned full = ring + stages * stage_bytes;
  const unsigned empty = full + barrier_bytes / 2;
  char* const scratch = shared + stages * stage_bytes + barrier_bytes;
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32;
  Predecessor predecessor;

  const int cluster = split * pair;
  const int rank = blockIdx.x % cluster;
  const int first_tile = blockIdx.x / cluster;
  const int tile_step = gridDim.x / cluster;
  const int tiles = p.tiles_down * p.tiles_across;
  const auto [first_block, end_block] = DepthShare(depth, split, rank);
  const auto corner = [&](int tile) { return corner_of<1>(p, tile, pair, rank); };

  if (threadIdx.x < stages) {
    barrier_init(full + 8 * threadIdx.x, 1);
    barrier_init(empty + 8 * threadIdx.x, 4 * (ping_pong ? 1 : groups) * pair);
    publish_barriers();
  }
  cluster > 1 ? cluster_sync() : __syncthreads();

  if (warp >= 4 * groups) {
    if constexpr (has_producer_group) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp != 4 * groups || lane != 0) return;
    const auto weights_at = [&](int block, int tap, int column) {
      if (halo_taps > 1) block += (block / p.depth_per_tap * (halo_taps - 1) + tap) * p.depth_per_tap;
      return packed.as_soon_as_safe(predecessor) + (static_cast<int64>(block) * p.packed_width + column) * 128;
    };
    const auto start_stage = [&](int stage, int block, int column) {
      barrier_expect(full + 8 * stage, input_bytes + halo_taps * weight_bytes);
#pragma unroll
      for (int tap = 0; tap < halo_taps; ++tap) {
        const unsigned to = ring + stage * stage_bytes + weight_offset + tap * weight_bytes;
        if (pair > 1) {
          constexpr int half = weight_bytes / 2;
          copy_bytes_to_pair(to + rank * half, weights_at(block, tap, column) + rank * half, half, full + 8 * stage);
        } else {
          copy_bytes(to, weights_at(block, tap, column), weight_bytes, full + 8 * stage);
        }
      }
    };
    prefetch_map(input);
    const Corner first = corner(first_tile);
    int started = min(stages, end_block - first_block);
    for (int stage = 0; stage < started; ++stage) start_stage(stage, first_block + stage, first.packed_x);
    if (first.y == 0) {
      for (int block = first_block + started; block < end_block; ++block) {
        for (int tap = 0; tap < halo_taps; ++tap) prefetch_bytes(weights_at(block, tap, first.packed_x), weight_bytes);
      }
    }

    Cursor cursor;
    bool has_weights = false;
    for (int tile = first_tile; tile < tiles; tile += tile_step) {
      const Corner at = corner(tile);
      const int line = at.y / p.x.positions;
      const int plane = line / p.y.positions;
      const int x = at.y % p.x.positions * p.x.stride - p.x.padding;
      const int y = line % p.y.positions * p.y.stride - p.y.padding;
      const int z = plane % p.z.positions * p.z.stride - p.z.padding;
      const int first_tap = first_block / p.depth_per_tap;
      int part = first_block % p.depth_per_tap;
      int tap_x = first_tap % p.x.taps;
      int tap_y = is_volume ? first_tap / p.x.taps % p.y.taps : first_tap / p.x.taps;
      int tap_z = first_tap / p.x.taps / p.y.taps;
      const Waited waited = predecessor.await();
      if (tile == first_tile) release_successor();
      for (int block = first_block; block < end_block; ++block) {
        if (started > 0) {
          --started;
        } else {
          barrier_wait(empty + 8 * cursor.stage, cursor.parity ^ 1);
          has_weights ? barrier_expect(full + 8 * cursor.stage, input_bytes)
                      : start_stage(cursor.stage, block, at.packed_x);
        }
        const unsigned to = ring + cursor.stage * stage_bytes;
        if (!p.is_image) {
          copy_tile(waited, to, input, block * block_depth, at.y, full + 8 * cursor.stage);
        } else {
          const int channel = (groups_apart ? 0 : at.group * p.group_channels) + part * block_depth;
          if constexpr (is_volume) {
            copy_voxels(waited, to, input, channel, x, y, z, groups_apart ? at.group : plane / p.z.positions,
                        tap_x * p.x.dilation, tap_y * p.y.dilation, tap_z * p.z.dilation, full + 8 * cursor.stage);
          } else {
            copy_pixels(waited, to, input, channel, x, y, groups_apart ? at.group : plane, tap_x * p.x.dilation,
                        tap_y * p.y.dilation, full + 8 * cursor.stage);
          }
          if (++part == p.depth_per_tap) {
            part = 0;
            if (++tap_x == p.x.taps) {
              tap_x = 0;
              if (++tap_y == p.y.taps && is_volume) {
                tap_y = 0;
                ++tap_z;
              }
            }
          }
        }
        cursor.advance(stages);
        has_weights |= p.holds && cursor.stage == 0;
      }
    }
    // Other blocks write where its copies did, after this barrier.
    if (groups > 1 && split > 1) cluster_sync();
    return;
  }

  if constexpr (has_producer_group) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  const int group = warp / 4;
  const int group_row = ping_pong ? 0 : group * 64 * slabs;
  const auto release = [&](int stage) {
    if (pair > 1) {
      if (lane < 2) barrier_arrive_in(empty + 8 * stage, lane);
    } else if (lane == 0) {
      barrier_arrive(empty + 8 * stage);
    }
  };
  Cursor cursor;
  int span = holds_moments ? 0 : 1;
  for (int tile = first_tile, turn = 0; tile < tiles; tile += tile_step, turn ^= 1) {
    if (ping_pong && turn != group) {
      const int passed = cursor.stage + depth;
      cursor = {passed % stages, cursor.parity ^ (passed / stages & 1)};
      continue;
    }
    const Corner at = corner(tile);
    // Of a slab's 64 rows:   warp 0   warp 1   warp 2   warp 3        of a warp's 16:   even part   odd part
    //                        0..15    16..31   32..47   48..63                          lane / 4    lane / 4 + 8
    const auto row_of = [&](int part) {
      const int row = at.y + group_row + part / 2 * 64 + warp % 4 * 16 + part % 2 * 8 + lane / 4;
      if constexpr (halo_taps == 1) return row;
      const int line = static_cast<unsigned>(row) / p.x.positions;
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
    int previous = 0;
    // With a path around the loop, the assembler would wait for each product before it starts the next.
    int block = first_block;
#pragma unroll 1
    do {
      barrier_wait(full + 8 * cursor.stage, cursor.parity);
      const uint64 a = matrix_at<row_bytes>(ring + cursor.stage * stage_bytes + group_row * row_bytes);
      const uint64 b = matrix_at(ring + cursor.stage * stage_bytes + weight_offset);
      begin_products();
#pragma unroll
      for (int i = 0; i < halo_taps * steps; ++i) {
        // Descriptors count in 16 bytes.
        const int tap = i / steps;
        const int step = i % steps * 2;
#pragma unroll
        for (int slab = 0; slab < slabs; ++slab) {
          multiply(sums[slab], a + (slab * 64 + tap * halo_step) * (row_bytes / 16) + step,
                   b + tap * (weight_bytes / 16) + step);
        }
      }
      commit_products();
      await_products<1>();
      if (block != first_block) release(previous);
      previous = cursor.stage;
      cursor.advance(stages);
    } while (++block < end_block);
    if (ping_pong && tile + tile_step < tiles) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
    if constexpr (has_norm && !early_columns) ending.load_columns(bias, gain.early(), first_block == 0);
    if constexpr (has_norm && holds_moments) {
#pragma unroll
      for (int part = 0; part < parts; ++part) ending.join_moments(part, span);
    }
    await_products<0>();
#pragma unroll
    for (auto& slab : sums) pin(slab);
    release(previous);

    ending.take(sums, bias, scale, !can_split || first_block == 0);
    if (can_split && split > 1) {
      // The sums of two groups go where the ring was, once all blocks have finished with theirs.
      if (groups > 1) cluster_sync();
      add_shares(ending, groups == 1 ? scratch : shared, warp, split, rank);
    }
    Stored* const staged = reinterpret_cast<Stored*>(scratch) + warp * 8 * staged_width;
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      if (is_mine(part)) ending.store(part, residual, epilogue, out, staged, overflow_reports.after(waited));
    }
    if constexpr (stores_moments) ending.store_moments(late_new_moments.after(waited), is_mine);
  }
  // The other block still arrives on this one's barriers.
  if (pair > 1) cluster_sync();
}
