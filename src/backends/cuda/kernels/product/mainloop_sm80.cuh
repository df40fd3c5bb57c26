// Matrix product and implicit-GEMM convolution with packed weights, on mma.sync: for every GPU from Turing on.
//
// A block computes one tile. All its threads copy into a ring of stages with cp.async, and all its warps multiply, with
// the fragments of the next 32-byte step on their way from shared memory. Turing has no cp.async: there are two stages,
// and the chunks of the next one wait in registers.
//
// A stage holds the left operand's rows, and then the weights' columns as further rows.
// The 16-byte chunks of a row are swizzled, so that the eight rows of an ldmatrix meet all the banks:
//
//   rows of 128 bytes   chunk c of row r lies at c ^ r % 8
//   rows of 64 bytes    chunk c of row r lies at c ^ r / 2 % 4
//
// The includer defines what scheduler.cuh, gather.cuh and epilogue.cuh need, Input, Operand (the type that is
// multiplied), and these constants:
//   warps_down, warps_across
//   steps                      2 or 4 in a stage
//   stages
//   resident                   blocks that must fit on one multiprocessor
//   can_split
//   through_l1                 the left operand passes through the L1 cache, where a window's next tap may find it
#include "mma.cuh"
#include "product/epilogue.cuh"
#include "product/gather.cuh"
#include "product/scheduler.cuh"

constexpr int warps = warps_down * warps_across;
constexpr int threads = 32 * warps;
constexpr int row_chunks = 2 * steps;
constexpr int row_bytes = 16 * row_chunks;
constexpr int input_bytes = tile_rows * row_bytes;
constexpr int stage_bytes = input_bytes + tile_columns * row_bytes;
constexpr int pass_bytes = 16 * threads;  // that the block copies with one instruction
constexpr int input_passes = input_bytes / pass_bytes;
constexpr int passes = stage_bytes / pass_bytes;
constexpr int pass_rows = threads / row_chunks;

static_assert(tile_rows == warps_down * slabs * 16 && tile_columns == warps_across * columns);
static_assert(input_bytes % pass_bytes == 0 && stage_bytes % pass_bytes == 0);
static_assert(pass_rows % 8 == 0, "a thread's rows must all be swizzled alike");
static_assert(HAS_ASYNC_COPY || stages == 2);

/// The byte at which a chunk lies, from the start of a stage.
INLINE unsigned swizzled(unsigned row, unsigned chunk) {
  return 16 * (row * row_chunks + (chunk ^ row / (8 / row_chunks) % row_chunks));
}

/// A thread's share of the copies into the ring. Stages are named by their byte offsets, and `block` counts the stages
/// of the depth. Those from `end` on are not copied.
class Feeder {
 public:
  INLINE Feeder(const GatheringParams& p, const Corner& at, int end, const char* packed, unsigned ring)
      : p_(p),
        end_(end),
        weights_(packed + static_cast<int64>(at.packed_x + threadIdx.x / row_chunks) * 128),
        place_(ring + swizzled(threadIdx.x / row_chunks, threadIdx.x % row_chunks)) {
#pragma unroll
    for (int pass = 0; pass < input_passes; ++pass) {
      windows_[pass] = window_of(p, at.y + pass * pass_rows + threadIdx.x / row_chunks);
      windows_[pass].offset += at.group * p.group_channels / (16 / sizeof(Operand::Stored));
    }
  }

  INLINE void fetch_inputs(const uint4* input, int block, unsigned stage) {
    const int chunk = block * row_chunks + threadIdx.x % row_chunks;
    const Place way = way_to(p_, chunk);
#pragma unroll
    for (int pass = 0; pass < input_passes; ++pass) {
      const bool is_real = (chunk < p_.gather.chunks) & is_in_image(p_, windows_[pass], way);
      copy(pass, stage, input + (windows_[pass].offset + way.offset), block < end_, is_real);
    }
  }

  /// They are packed in swizzled rows of 128 bytes, of which a shallow stage takes half.
  INLINE void fetch_weights(unsigned block, unsigned stage) {
    const unsigned chunk = block % (8 / row_chunks) * row_chunks + threadIdx.x % row_chunks;
    const char* const from = weights_ + static_cast<int64>(block / (8 / row_chunks)) * p_.packed_width * 128 +
                             (chunk ^ threadIdx.x / row_chunks % 8) * 16;
#pragma unroll
    for (int pass = input_passes; pass < passes; ++pass)
      copy(pass, stage, from + (pass - input_passes) * pass_rows * 128, static_cast<int>(block) < end_, true);
  }

  /// Waits until the whole block has filled `stage`, the oldest that is on its way, and has read all earlier ones.
  INLINE void await(unsigned stage) const {
#if !HAS_ASYNC_COPY
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(place_ + stage + pass * pass_bytes),
                   "r"(held_[pass].x), "r"(held_[pass].y), "r"(held_[pass].z), "r"(held_[pass].w)
                   : "memory");
    }
#endif
    await_copies<stages - 2>();
    __syncthreads();
  }

 private:
  /// What is not real becomes zeros, and is not read. With predicates, since a branch would keep the assembler from
  /// spreading the copies among the products.
  INLINE void copy(int pass, unsigned stage, const void* from, bool wanted, bool is_real) {
#if HAS_ASYNC_COPY
#define COPY_CHUNK(level)                                                                          \
  asm volatile(                                                                                    \
      "{.reg .pred zeros, wanted; setp.eq.u32 zeros, %2, 0; setp.ne.u32 wanted, %3, 0;"            \
      "@wanted cp.async." level                                                                    \
      ".shared.global.L2::128B [%0], [%1], 16, zeros;}" ::"r"(place_ + stage + pass * pass_bytes), \
      "l"(from), "r"(static_cast<unsigned>(is_real)), "r"(static_cast<unsigned>(wanted))           \
      : "memory")
    if (through_l1 && pass < input_passes) {
      COPY_CHUNK("ca");
    } else {
      COPY_CHUNK("cg");
    }
#else
    uint4& to = held_[pass];
    if (pass < input_passes) to = {};
    asm volatile("{.reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted ld.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
                 : "l"(from), "r"(static_cast<unsigned>(wanted & is_real))
                 : "memory");
#endif
  }

  const GatheringParams& p_;
  int end_;
  const char* weights_;
  unsigned place_;
  Place windows_[input_passes];
#if !HAS_ASYNC_COPY
  uint4 held_[passes] = {};
#endif
};

/// A warp's operands for one step, in the layout of mma.cuh.
struct Fragments {
  /// `left` and `right` are the lane's addresses for ldmatrix in the first step of a stage.
  INLINE void load(unsigned left, unsigned right, int step) {
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) load_matrices(a[slab], (left ^ step * 32) + slab * 16 * row_bytes);
#pragma unroll
    for (int i = 0; i < columns / 16; ++i) load_matrices(b[i], (right ^ step * 32) + i * 16 * row_bytes);
  }

  INLINE void multiply_into(Sums& sums) {
    if constexpr (sizeof(Operand::Stored) == 4) {
#pragma unroll
      for (int i = 0; i < 4 * slabs; ++i) a[i / 4][i % 4] = round_to_tf32(a[i / 4][i % 4]);
    }
#pragma unroll
    for (int i = 0; i < slabs * columns / 8; ++i) {
      // To and fro, so that each product shares an operand with the last.
      const int eight = i / slabs;
      const int slab = eight % 2 == 0 ? i % slabs : slabs - 1 - i % slabs;
      multiply_fragments(Operand{}, reinterpret_cast<Sum(&)[4]>(sums[slab][4 * eight]), a[slab],
                         b[eight / 2][eight % 2 * 2], b[eight / 2][eight % 2 * 2 + 1]);
    }
  }

  unsigned a[slabs][4];
  unsigned b[columns / 16][4];  // b0 and b1 of eight columns, and of the next eight
};

/// Split-K. The `split` warps that have the same sums each leave theirs in `shares`. The last to come adds them all,
/// in the order of their ranks, and only it gets true.
INLINE bool add_shares(Sums& sums, uint4* shares, unsigned* arrivals, int split, int rank) {
  constexpr int fours = slabs * columns / 8;
  const auto four = [&](int i) { return &sums[i / (columns / 8)][i % (columns / 8) * 4]; };
  shares += threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < fours; ++i) {
    const Vector<Sum, 4> own = {four(i)[0], four(i)[1], four(i)[2], four(i)[3]};
    __stcg(shares + (rank * fours + i) * 32, narrow::bits_as<uint4>(own));
  }
  // Between two barriers, one lane releases and acquires for its warp. The last one turns the counter back to 0.
  __syncwarp();
  unsigned earlier = 0;
  if (threadIdx.x % 32 == 0)
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(arrivals), "r"(split - 1) : "memory");
  __syncwarp();
  if (__shfl_sync(~0U, earlier, 0) != split - 1) return false;
#pragma unroll
  for (int i = 0; i < 4 * fours; ++i) four(i / 4)[i % 4] = 0;
#pragma unroll(fours <= 8 ? 2 : 1)
  for (int from = 0; from < split; ++from) {
#pragma unroll
    for (int i = 0; i < fours; ++i) {
      const auto share = narrow::bits_as<Vector<Sum, 4>>(__ldcg(shares + (from * fours + i) * 32));
#pragma unroll
      for (int j = 0; j < 4; ++j) four(i)[j] += share.at[j];
    }
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(threads, resident)
    product(const GatheringParams p, Late<const uint4> late_input, Late<uint4> late_shares,
            Late<unsigned> late_arrivals, Input<1, char> packed, Input<2, BiasType::Stored> bias_input,
            Late<const ResidualType::Stored> late_residual, Input<4, float> scale_input, Late<Stored> late_out,
            Late<const float2> late_moments, InputOf<true, BiasType::Stored> gain, Late<float2> late_new_moments,
            Late<Reports> overflow_reports GENERATED_PARAMETERS) {
  extern __shared__ __align__(128) char shared[];
  const unsigned ring = shared_address(shared);
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int split = can_split ? p.split : 1;
  const auto over_split = [&](int n) { return can_split ? quotient(n, p.by_split) : n; };
  const int tile = over_split(blockIdx.x);
  const int rank = blockIdx.x - tile * split;
  const Corner at = corner_of<true>(p, tile);
  const int first_block = over_split(rank * p.depth);
  const int end_block = over_split((rank + 1) * p.depth);
  const int warp_row = warp % warps_down * slabs * 16;
  const int warp_column = warp / warps_down * columns;

  release_successor();
  Predecessor predecessor;
  Feeder feeder(p, at, end_block, packed.as_soon_as_safe(predecessor), ring);
#pragma unroll
  for (int stage = 0; stage < stages - 1; ++stage) feeder.fetch_weights(first_block + stage, stage * stage_bytes);
  const Waited waited = predecessor.await();
  const uint4* const input = late_input.after(waited);
#pragma unroll
  for (int stage = 0; stage < stages - 1; ++stage) {
    feeder.fetch_inputs(input, first_block + stage, stage * stage_bytes);
    commit_copies();
  }

  const BiasType::Stored* const bias = bias_input.as_soon_as_safe(predecessor);
  const float* const scale = scale_input.as_soon_as_safe(predecessor);
  const ResidualType::Stored* const residual = late_residual.after(waited);
  GENERATED_FUNCTION;
  Epilogue ending(p, at.x + warp_column, at.end, [&](int part) { return at.y + warp_row + part * 8 + lane / 4; });
  Sums sums;
  ending.start(sums, bias, scale, rank == 0);
  PREFETCH_EXTRAS(ending);
  if constexpr (has_residual) ending.prefetch(residual, p.residual_pitch);

  const unsigned left = ring + swizzled(warp_row + lane % 16, lane / 16);
  const unsigned right = ring + swizzled(tile_rows + warp_column + lane / 16 * 8 + lane % 8, lane / 8 % 2);
  unsigned reading = 0;
  unsigned writing = (stages - 1) * stage_bytes;
  Fragments fragments[2];
  // The products lag one step behind the loads, so a warp has work while the first fragments of a stage come.
  const auto take_stage = [&](int block, bool is_first) {
    feeder.await(reading);
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      fragments[step % 2].load(left + reading, right + reading, step);
      if (step == 0) feeder.fetch_inputs(input, block + stages - 1, writing);
      if (step == (HAS_ASYNC_COPY ? steps / 2 : 0)) {
        feeder.fetch_weights(block + stages - 1, writing);
        commit_copies();
      }
      if (step > 0 || !is_first) fragments[(step + 1) % 2].multiply_into(sums);
    }
    writing = reading;
    reading = reading == (stages - 1) * stage_bytes ? 0 : reading + stage_bytes;
  };
  take_stage(first_block, true);
#pragma unroll 1
  for (int block = first_block + 1; block < end_block; ++block) take_stage(block, false);
  fragments[1].multiply_into(sums);

  // Ragged rows are staged where the ring was.
  if constexpr (staging) __syncthreads();
  if (can_split && split > 1) {
    const int own = tile * warps + warp;
    uint4* const shares = late_shares.after(waited) + static_cast<int64>(own) * split * (slabs * columns * 4);
    if (!add_shares(sums, shares, late_arrivals.after(waited) + own, split, rank)) return;
  }
  if constexpr (has_residual && early_residual) {
#pragma unroll
    for (int part = 0; part < parts; ++part) ending.load_residual(residual, part);
  }
  if constexpr (has_norm) {
    ending.take_moments(late_moments.after(waited));
    ending.load_columns(bias, gain.early(), true);
  }
  ending.take(sums, bias, scale, true);
  Stored* const staged = reinterpret_cast<Stored*>(shared) + warp * 8 * staged_width;
#pragma unroll
  for (int part = 0; part < parts; ++part) ending.store(part, residual, epilogue, late_out.after(waited), staged);
  const auto all = [](int) { return true; };
  if constexpr (stores_moments) ending.store_moments(late_new_moments.after(waited), all);
  ending.report_overflows(overflow_reports.after(waited), all);
}
