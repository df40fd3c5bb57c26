// Matrix product and implicit-GEMM convolution with packed weights on Hopper:
// out = epilogue(activate(a w + bias + residual)).
//
// One thread feeds a ring of stages, each 128 bytes of the depth, through the copy engine. It starts on the weights
// before the kernel waits for its predecessor. Warpgroups multiply, and store straight from their accumulators: the
// weights' columns are packed in the order that leaves each thread adjacent results, 16 bytes of them if it can.
//
// The includer defines Input, the result's Type, BiasType, ResidualType, Sum (the accumulators' type), activate(),
// multiply(), and these constants:
//   block_depth             elements in 128 bytes of the operands
//   steps                   how many of a block's four 32-byte steps hold data
//   adjacent                8 or 16 columns in a row for each thread
//   rescales                the result is multiplied after the activation
//   scaled                  the operands have 8 bits, and the product has a scale and a bias for each column
//   groups, slabs, columns  warpgroups, and the 64-row slabs and the columns that each computes
//   alternate               the groups take tiles in turn, so that one's stores overlap the other's products
//   has_residual, early_residual (load it before the products), ragged (rows are not 16-byte aligned), can_split
//   resident                blocks that must fit on one multiprocessor
//   lends                   the feeding thread has a whole warpgroup, which gives its registers to the others
//   has_activation          activate() is not the identity
//   grouped                 each tile lies in one group of columns, and reads that group's channels
//   is_volume               a convolution has three spatial axes
//   halo_taps, halo_step    a stage's pixels serve so many taps along x, which are so many pixels apart; see below
//   has_epilogue            InlineFunction::epilogue follows, and PREFETCH_EXTRAS(prefetch) names what it will read
//   gated                   it takes two columns for each result; runs of 32 from the weights' two halves alternate
//   guarded                 a result that overflows float16 is reported
//
// With a halo, the rows of a tile are consecutive pixels of the padded image, and a stage has a few more. Each tap
// along x multiplies the same stage from a later row, so the image is fetched once for all. The rows whose windows
// would run past the end of a line are not stored:
//
//   pixels   _ a b c d _ _ e f g h _       tap 0 starts at the first, tap 1 at a, tap 2 at b
//   rows     0 1 2 3 . . 4 5 6 7 . .
#include "hopper.cuh"
#include "product_params.cuh"

using Stored = Type::Stored;

constexpr int tile_rows = 64 * slabs * (alternate ? 1 : groups);
constexpr int input_bytes = (tile_rows + (halo_taps - 1) * halo_step) * 128;
constexpr int weight_offset = (input_bytes + 1023) / 1024 * 1024;
constexpr int weight_bytes = columns * 128;  // for one tap
constexpr int stage_bytes = weight_offset + halo_taps * weight_bytes;
constexpr int barrier_bytes = 512;
constexpr int runs = columns / 32;  // of eight results, for each thread and row

/// Where a run starts, from the thread's first column.
INLINE constexpr int offset_of(int run) { return adjacent == 16 ? run / 2 * 64 + run % 2 * 8 : run * 32; }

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

/// Where a tile starts.
struct Corner {
  int x;
  int y;
  int end;  // of its group's columns
  int packed_x;
  int channel;
};

/// Of `count` elements that remain in the row; the rest are zero.
template <class From>
INLINE Elements<From, 8> load_eight(const typename From::Stored* from, int count) {
  if constexpr (!ragged) return Elements<From, 8>::load(from, count > 0);
  Vector<typename From::Stored, 8> stored;
#pragma unroll
  for (int i = 0; i < 8; ++i) stored.at[i] = i < count ? from[i] : 0;
  return narrow::bits_as<Elements<From, 8>>(stored);
}

extern "C" __global__ void __launch_bounds__(128 * groups + (lends ? 128 : 32), resident)
    product(const __grid_constant__ TensorMap input, const ProductParams p, Input<1, char> packed,
            Input<2, BiasType::Stored> bias_input, Late<const ResidualType::Stored> late_residual,
            Input<4, float> scale_input, Late<Stored> late_out, Late<Reports> overflow_reports GENERATED_PARAMETERS) {
  const int height = p.height;
  const int width = p.width;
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
  const int first_block = split > 1 ? rank * depth / split : 0;
  const int end_block = split > 1 ? (rank + 1) * depth / split : depth;
  // Tiles that run together share the larger operand, so that it is read from memory once.
  const auto corner = [&](int tile) {
    if (p.backwards) tile = tiles - 1 - tile;
    const bool down_first = width > height;
    const int down = down_first ? tile % p.tiles_down : tile / p.tiles_across;
    const int across = down_first ? tile / p.tiles_down : tile % p.tiles_across;
    const int row = (pair > 1 ? 2 * down + rank : down) * tile_rows;
    if constexpr (!grouped) return Corner{across * columns, row, width, across * columns, 0};
    const int tiles_each = (p.group_width + columns - 1) / columns;
    const int group = across / tiles_each;
    const int x = across % tiles_each * columns;
    return Corner{group * p.group_width + x, row, (group + 1) * p.group_width, group * p.packed_group_width + x,
                  group * p.group_channels};
  };

  if (threadIdx.x < stages) {
    barrier_init(full + 8 * threadIdx.x, 1);
    barrier_init(empty + 8 * threadIdx.x, 4 * (alternate ? 1 : groups) * pair);
    publish_barriers();
  }
  cluster > 1 ? cluster_sync() : __syncthreads();

  if (warp >= 4 * groups) {
    if constexpr (lends) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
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
          if constexpr (is_volume) {
            copy_voxels(waited, to, input, at.channel + part * block_depth, x, y, z, plane / p.z.positions,
                        tap_x * p.x.dilation, tap_y * p.y.dilation, tap_z * p.z.dilation, full + 8 * cursor.stage);
          } else {
            copy_pixels(waited, to, input, at.channel + part * block_depth, x, y, plane, tap_x * p.x.dilation,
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
    return;
  }

  if constexpr (lends) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  const int group = warp / 4;
  const int group_row = alternate ? 0 : group * 64 * slabs;
  const auto release = [&](int stage) {
    if (pair > 1) {
      if (lane < 2) barrier_arrive_in(empty + 8 * stage, lane);
    } else if (lane == 0) {
      barrier_arrive(empty + 8 * stage);
    }
  };
  Cursor cursor;
  for (int tile = first_tile, turn = 0; tile < tiles; tile += tile_step, turn ^= 1) {
    if (alternate && turn != group) {
      const int passed = cursor.stage + depth;
      cursor = {passed % stages, cursor.parity ^ (passed / stages & 1)};
      continue;
    }
    const Corner at = corner(tile);
    const int first_column = at.x + lane % 4 * adjacent;
    const auto is_inside = [&](int run) { return first_column + offset_of(run) < at.end; };
    const auto column_of = [&](int run) {
      return gated ? at.x / 2 + run / 2 * 32 + lane % 4 * 8 + run % 2 * (width / 2) : first_column + offset_of(run);
    };
    // How many columns there are from that one on.
    const auto count_from = [&](int run) { return at.end - first_column - offset_of(run); };
    const int result_width = gated ? width / 2 : width;
    // A thread has two rows in each slab, eight apart. One that is not stored is `height` or more.
    const auto row_of = [&](int part) {
      const int row = at.y + group_row + part / 2 * 64 + warp % 4 * 16 + part % 2 * 8 + lane / 4;
      if constexpr (halo_taps == 1) return row;
      const int line = static_cast<unsigned>(row) / p.x.positions;
      const int x = row - line * p.x.positions;
      return x < p.line_width ? line * p.line_width + x : height;
    };
    const auto is_mine = [&](int part) { return split == 1 || ((warp * 2 + part) & (split - 1)) == rank; };

    const BiasType::Stored* const bias = bias_input.as_soon_as_safe(predecessor);
    const float* const scale = scale_input.as_soon_as_safe(predecessor);
    Sum sums[slabs][columns / 2];
    const auto place = [](int part, int run, int i) { return run * 16 + i / 2 * 4 + part % 2 * 2 + i % 2; };
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      const bool has_bias = !scaled && bias != nullptr && first_block == 0;
      const auto start = load_eight<BiasType>(bias + column_of(run), has_bias ? count_from(run) : 0);
#pragma unroll
      for (int i = 0; i < 16 * slabs; ++i) sums[i / 16][place(i / 8, run, i % 8)] = start[i % 8];
    }
    if (scaled && lane * 32 < columns && at.x + lane * 32 < width) {
      prefetch_line(scale + at.x + lane * 32);
      prefetch_line(bias + at.x + lane * 32);
    }
    const Waited waited = predecessor.await();
    const ResidualType::Stored* const residual = late_residual.after(waited);
    Stored* const out = late_out.after(waited);
    GENERATED_FUNCTION;

    Elements<ResidualType, 8> added[2 * slabs][runs];
    const auto load_residual = [&](int part) {
      const int row = row_of(part);
      const ResidualType::Stored* from = residual + static_cast<int64>(row) * width;
#pragma unroll
      for (int run = 0; run < runs; ++run) {
        const int count = row < height && is_mine(part) ? count_from(run) : 0;
        if constexpr (adjacent == 8 || sizeof(ResidualType::Stored) > 1) {
          added[part][run] = load_eight<ResidualType>(from + column_of(run), count);
        } else if (run % 2 == 0) {
          const auto both = Elements<ResidualType, 16>::load(from + column_of(run), count > 0);
#pragma unroll
          for (int i = 0; i < 4; ++i) added[part][run + i / 2].raw.at[i % 2] = both.raw.at[i];
        }
      }
    };
    // For a tensor of the result's shape that is read after the products.
    const auto prefetch = [&](const auto* tensor) {
      constexpr int line = 128 / sizeof(*tensor);
#pragma unroll
      for (int first = 0; first < (gated ? columns / 2 : columns); first += 4 * line) {
#pragma unroll
        for (int part = 0; part < 2 * slabs; ++part) {
          const int offset = first + lane % 4 * line;
          const int column = (gated ? at.x / 2 : at.x) + offset;
          if (offset < (gated ? columns / 2 : columns) && row_of(part) < height && column < result_width) {
            prefetch_line(tensor + static_cast<int64>(row_of(part)) * result_width + column);
          }
        }
      }
    };
    PREFETCH_EXTRAS(prefetch);
    if constexpr (has_residual && early_residual) {
#pragma unroll
      for (int part = 0; part < 2 * slabs; ++part) load_residual(part);
    } else if constexpr (has_residual) {
      prefetch(residual);
    }

    if (alternate && tile != first_tile) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
#pragma unroll
    for (auto& slab : sums) pin(slab);
    int previous = 0;
    // With a path around the loop, the assembler would wait for each product before it starts the next.
    int block = first_block;
#pragma unroll 1
    do {
      barrier_wait(full + 8 * cursor.stage, cursor.parity);
      const uint64 a = matrix_at(ring + cursor.stage * stage_bytes + group_row * 128);
      const uint64 b = matrix_at(ring + cursor.stage * stage_bytes + weight_offset);
      begin_products();
#pragma unroll
      for (int i = 0; i < halo_taps * steps; ++i) {
        // Descriptors count in 16 bytes.
        const int tap = i / steps;
        const int step = i % steps * 2;
#pragma unroll
        for (int slab = 0; slab < slabs; ++slab) {
          multiply(sums[slab], a + (slab * 64 + tap * halo_step) * 8 + step, b + tap * (weight_bytes / 16) + step);
        }
      }
      commit_products();
      await_products<1>();
      if (block != first_block) release(previous);
      previous = cursor.stage;
      cursor.advance(stages);
    } while (++block < end_block);
    if (alternate && tile + tile_step < tiles) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
    await_products<0>();
#pragma unroll
    for (auto& slab : sums) pin(slab);
    release(previous);

    float totals[slabs][columns / 2];
    const auto sum = [&](int part, int run, int i) -> float& { return totals[part / 2][place(part, run, i)]; };
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      // Columns past the end are never stored, so any factors will do for them.
      const int column = ragged ? column_of(run) : min(column_of(run), width - 8);
      const int count = !scaled ? 0 : ragged ? width - column : 8;
      const auto factors = load_eight<types::float32>(scale + column, count);
      const auto offsets = load_eight<BiasType>(bias + column, can_split && first_block != 0 ? 0 : count);
#pragma unroll
      for (int i = 0; i < 16 * slabs; ++i) {
        const float product = sums[i / 16][place(i / 8, run, i % 8)];
        sum(i / 8, run, i % 8) = scaled ? product * factors[i % 8] + offsets[i % 8] : product;
      }
    }

    if (can_split && split > 1) {
      // Each run of eight rows has an owner, to which all blocks send their sums, and which adds them in rank order.
      const auto slot = [&](int from, int part, int quarter) {
        return (((from * 8 * groups + warp * 2 + part) / split * runs * 2 + quarter) * 32 + lane) * 16;
      };
      // The sums of two groups go where the ring was, once all blocks have finished with theirs.
      char* const inbox = groups == 1 ? scratch : shared;
      if (groups > 1) cluster_sync();
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const unsigned to = in_block(shared_address(inbox), (warp * 2 + part) & (split - 1)) + slot(rank, part, 0);
#pragma unroll
        for (int quarter = 0; quarter < runs * 2; ++quarter) {
          const auto value = [&](int i) { return sum(part, quarter / 2, quarter % 2 * 4 + i); };
          asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to + quarter * 512), "f"(value(0)),
                       "f"(value(1)), "f"(value(2)), "f"(value(3))
                       : "memory");
        }
      }
      cluster_sync();
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        if (!is_mine(part)) continue;
#pragma unroll
        for (int i = 0; i < runs * 8; ++i) sum(part, i / 8, i % 8) = 0;
#pragma unroll 2
        for (int from = 0; from < split; ++from) {
          const char* values = inbox + slot(from, part, 0);
#pragma unroll
          for (int quarter = 0; quarter < runs * 2; ++quarter) {
            const auto four = load_vector<4>(reinterpret_cast<const float*>(values + quarter * 512));
#pragma unroll
            for (int i = 0; i < 4; ++i) sum(part, quarter / 2, quarter % 2 * 4 + i) += four.at[i];
          }
        }
      }
    }

#pragma unroll
    for (int part = 0; part < 2 * slabs; ++part) {
      if (!is_mine(part)) continue;
      if constexpr (has_residual && !early_residual) load_residual(part);
      const int row = row_of(part);
      const auto activated = [&](int run, int i) {
        float& value = sum(part, run, i);
        if constexpr (has_residual) value += added[part][run][i] * (scaled ? p.residual_scale : 1.0F);
        return activate(value) * (rescales ? p.output_factor : 1.0F);
      };
      constexpr int runs_each = gated ? 2 : adjacent / 8;  // that are stored together
      if constexpr (has_epilogue) {
        // Before any store, so that its loads can all be on their way together.
#pragma unroll
        for (int run = 0; run < runs; run += runs_each) {
          float operands[2][8];
          float results[8];
#pragma unroll
          for (int i = 0; i < 8 * runs_each; ++i) operands[i / 8][i % 8] = activated(run + i / 8, i % 8);
          epilogue(min(row, height - 1), min(column_of(run), result_width - 8) >> 3, operands[0], operands[1], results);
#pragma unroll
          for (int i = 0; i < 8; ++i) sum(part, run, i) = results[i];
        }
      }

      Stored* const to = out + static_cast<int64>(row) * result_width;
      constexpr int staged_width = columns + 8;
      Stored* const staged = reinterpret_cast<Stored*>(scratch) + warp * 8 * staged_width;
      unsigned top = 0;
#pragma unroll
      for (int run = 0; run < runs; run += runs_each) {
        float results[adjacent];
#pragma unroll
        for (int i = 0; i < adjacent; ++i)
          results[i] = has_epilogue ? sum(part, run, i) : activated(run + i / 8, i % 8);
        if constexpr (ragged) {
          store_rounded<Type>(staged + lane / 4 * staged_width + run * 32 + lane % 4 * 8, results);
        } else if (row < height && is_inside(run)) {
          store_rounded<Type>(to + column_of(run), results);
        }
        if (guarded && row < height && is_inside(run)) {
#pragma unroll
          for (int i = 0; i < 8; i += 2)
            top = larger_halves(top, types::float16::encode_pair(results[i], results[i + 1]));
        }
      }
      // Adding to the exponents carries into the signs only from an infinity.
      if (guarded && ((top & 0x7c007c00) + 0x04000400 & 0x80008000) != 0) {
#pragma unroll
        for (int run = 0; run < runs; run += runs_each) {
          // An activation that reaches so far is a ReLU there.
          float wide[8];
#pragma unroll
          for (int i = 0; i < 8; ++i)
            wide[i] = has_activation && !has_epilogue ? fmaxf(sum(part, run, i), 0) : sum(part, run, i);
          if (is_inside(run)) check_range(wide, overflow_reports.after(waited), p.guard);
        }
      }
      if constexpr (ragged) {
        // Unaligned rows leave through shared memory, so that a warp still writes adjacent elements.
        __syncwarp();
#pragma unroll 2
        for (int down = 0; down < 8; ++down) {
          const int its_row = halo_taps > 1 ? __shfl_sync(~0U, row, 4 * down) : row - lane / 4 + down;
          if (its_row >= height) continue;
          Stored* const line = out + static_cast<int64>(its_row) * width + at.x + lane;
#pragma unroll
          for (int run = 0; run < runs; ++run) {
            if (at.x + lane + run * 32 < width) line[run * 32] = staged[down * staged_width + lane + run * 32];
          }
        }
        __syncwarp();
      }
    }
  }
  // The other block still arrives on this one's barriers.
  if (pair > 1) cluster_sync();
}
