// A product of a few rows, which streams its weights past them at the memory's rate: packed 16-bit weights as the
// tiled products have them, or quantised rows as the engine file does.
//
// A tile is 16 columns, and a step is 128 bytes of each. A block takes its tiles in rounds, in which `ways` warps share
// the steps of a tile. Each warp feeds a ring of steps of its own, from before the kernel waits for its predecessor,
// so the memory stays busy between layers. On tensor cores the weights are the left operand, and the rows the right:
//
//     lane = 4 g + t      weights: columns g and g + 8, pieces t and t + 4 of the step's eight
//                         rows:    row g, the same depths         sums: columns g and g + 8 of rows 2 t and 2 t + 1
//
// The includer defines InlineFunction::epilogue, `activate`, the types Type (of the rows), Source (of input 0), Result,
// GainInput and ShiftInput, and these constants:
//   depth, width            of the weights; the depth is a multiple of 8
//   bits                    of a weight; below 16 it also defines what quantised_rows.cuh needs
//   most_rows               in one pass over the weights: 1, or up to 8
//   warps, ways, stages     of a block, on one tile, and steps in a ring
//   on_tensor_cores, is_bfloat, has_bias, has_residual, has_epilogue, gated
//   normalises              the rows go through row_norm.cuh first
#include "mma.cuh"
#include "quantised_rows.cuh"
#include "row_norm.cuh"
#include "tile_packing.cuh"

constexpr bool quantised = bits < 16;
constexpr int word_depth = 32 / bits;
constexpr int piece_depth = 4 * word_depth;
constexpr int step_depth = 8 * piece_depth;
constexpr int steps = (depth + step_depth - 1) / step_depth;
constexpr int turns = (steps + ways - 1) / ways;  // of a warp in a round
constexpr int result_width = gated ? width / 2 : width;
constexpr int round_width = 16 * (warps / ways) / (gated ? 2 : 1);  // columns of the result
constexpr int rounds = (result_width + round_width - 1) / round_width;

// A stage has the 128 bytes of each column, and then the runs of 16 bytes that hold their scales and zero points.
constexpr int scales_in_run = 16 / sizeof(Scale::Stored);
constexpr int runs = quantised ? ((step_depth + block - 1) / block + scales_in_run - 1) / scales_in_run : 0;
constexpr int all_runs = runs * (has_zero_points ? 2 : 1);
constexpr int stage_bytes = 16 * (128 + 16 * all_runs);
constexpr int row_pitch = steps * step_depth + 64 / sizeof(Type::Stored);  // two rows' reads meet other banks

/// The first of a warp's columns in a round.
INLINE int tile_start(int round, int warp) {
  const int slot = warp / ways;
  return gated ? round * round_width + slot / 2 * 16 + slot % 2 * result_width : round * round_width + slot * 16;
}

/// A warp's way through its steps.
struct Cursor {
  INLINE void advance() {
    if (++turn < turns) return;
    turn = 0;
    round += gridDim.x;
  }
  [[nodiscard]] INLINE int step() const { return turn * ways + threadIdx.x / 32 % ways; }
  [[nodiscard]] INLINE bool is_real() const { return round < rounds && step() < steps; }

  int round = blockIdx.x;
  int turn = 0;
};

/// Columns beyond the last repeat it.
INLINE const unsigned char* address_of(const unsigned char* weights, int column, int piece) {
  column = min(column, width - 1);
  if constexpr (quantised) return weights + static_cast<int64>(column) * row_bytes + 16 * piece;
  return weights + 16 * piece_at(place_of(column, width, gated), piece, packed_width_of(width));
}

/// Where a stage has a piece: neighbouring columns take the halves of the banks in turn.
INLINE int piece_in_stage(int column, int piece) { return 128 * column + 16 * (piece ^ column % 2 * 4); }

INLINE void fetch(unsigned char* stage, const unsigned char* weights, const Cursor& at) {
  const int lane = threadIdx.x % 32;
  const int first = tile_start(at.round, threadIdx.x / 32);
  if (at.is_real()) {
    const int piece = 8 * at.step() + lane % 8;
    const bool is_inside = depth % step_depth == 0 || piece * piece_depth < depth;
#pragma unroll
    for (int column = lane / 8, i = 0; i < 4; column += 4, ++i) {
      copy_later<16>(stage + piece_in_stage(column, lane % 8),
                     address_of(weights, first + column, is_inside ? piece : 0), is_inside);
    }
    if constexpr (quantised) {
#pragma unroll
      for (int i = 0; i < (16 * all_runs + 31) / 32; ++i) {
        const int item = 32 * i + lane;
        if (item >= 16 * all_runs) break;
        const int run = at.step() * step_depth / block / scales_in_run + item % runs;
        const bool exists = 16 * run < zero_points_offset - scales_offset;
        const int part = item % all_runs < runs ? scales_offset : zero_points_offset;
        copy_later<16>(stage + 2048 + 16 * item, address_of(weights, first + item / all_runs, exists ? run : 0) + part,
                       exists);
      }
    }
  }
  commit_copies();
}

/// The scale and the zero point of one word of a stage.
INLINE float2 scaling_of(const unsigned char* stage, int step, int column, int piece, int word) {
  if constexpr (quantised) {
    const int k = step * step_depth + piece * piece_depth + (block < piece_depth ? word * word_depth : 0);
    // What follows the last scale may be NaN, which the zeros after a row would not cancel.
    const int index =
        static_cast<unsigned>(depth % step_depth == 0 ? k : min(k, depth - 1)) / block % (runs * scales_in_run);
    const unsigned char* own = stage + 2048 + 16 * all_runs * column;
    return {scale_at(own, index), has_zero_points ? scale_at(own + 16 * runs, index) : middle_code};
  }
  return {1, 0};
}

/// Where a row in shared memory has its run of eight from depth k on, so that a quad reads adjacent runs.
INLINE int run_in_row(int k) {
  constexpr int each = piece_depth / 8;
  const int run = k / 8;
  return 8 * (run / (4 * each) * (4 * each) + run % each * 4 + run / each % 4);
}

/// Stores eight elements of a row. Tensor cores get a word's codes in pairs that lie 16 bits apart.
INLINE void stage_elements(Type::Stored* row, int k, const float (&values)[8]) {
  float ordered[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int place = i % word_depth;
    ordered[i] = values[on_tensor_cores ? i - place + place / 2 + place % 2 * (word_depth / 2) : i];
  }
  store_elements<Type, 8>(row + run_in_row(k), ordered);
}

INLINE unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  if constexpr (is_bfloat) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

/// Pair `i` of a word's weights. A code in the low bits of a power of two is the sum of both, with no conversion.
template <class Half>
INLINE unsigned weight_pair(unsigned word, int i, float2 scaling) {
  if constexpr (!quantised) return word;
  constexpr unsigned power_bits = is_bfloat ? 0x43004300 : 0x64006400;
  constexpr float power = is_bfloat ? 128 : 1024;
  const auto twice = [](float x) { return Half::encode_pair(x, x); };
  // float16 has room for a byte's upper code where it lies, which saves a shift.
  const int lift = is_bfloat ? 0 : i * bits % 8;
  const float unit = 1.0F / (1 << lift);
  unsigned pair;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;"
      : "=r"(pair)
      : "r"(word >> (i * bits - lift)), "r"(((1U << bits) - 1) * 0x10001 << lift), "r"(power_bits));
  pair = multiply_add_pairs(pair, twice(unit), twice(-power * unit - (has_zero_points ? 0 : middle_code)));
  if (has_zero_points) pair = multiply_add_pairs(pair, twice(1), twice(-scaling.y));
  return multiply_add_pairs(pair, twice(scaling.x), 0x80008000);
}

/// A warp's sums for one tile.
template <class Operand, bool OnTensorCores>
struct Sums {
  /// `words` are the lane's piece of its two columns, `x` is that piece in the first row, and `scaling(half, word)`
  /// gives the scale and the zero point.
  template <class Scaling>
  INLINE void add(const Vector<unsigned, 4> (&words)[2], const Type::Stored* x, int rows, const Scaling& scaling) {
    x += min(static_cast<int>(threadIdx.x % 32 / 4), rows - 1) * row_pitch;
#pragma unroll
    for (int run = 0; run < piece_depth / 8; ++run) {
      const auto b = load_vector<4>(reinterpret_cast<const unsigned*>(x + 32 * run));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        unsigned a[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int pair = 4 * run + 2 * i + j / 2;
          const int word = pair / (word_depth / 2);
          a[j] = weight_pair<Operand>(words[j % 2].at[word], pair % (word_depth / 2), scaling(j % 2, word));
        }
        multiply_fragments(Operand(), chains[i], a, b.at[2 * i], b.at[2 * i + 1]);
      }
    }
  }

  /// To [row][16 columns].
  INLINE void store(float* to) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = lane % 4 * 2 + i % 2;
      if (row < most_rows) to[16 * row + lane / 4 + i / 2 * 8] = chains[0][i] + chains[1][i];
    }
  }

  float chains[2][4] = {};  // which do not wait for each other
};

/// The same in FP32 arithmetic, for quantised weights.
template <class Operand>
struct Sums<Operand, false> {
  template <class Scaling>
  INLINE void add(const Vector<unsigned, 4> (&words)[2], const Type::Stored* x, int rows, const Scaling& scaling) {
#pragma unroll
    for (int run = 0; run < piece_depth / 8; ++run) {
      float weights[2][8];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int k = 8 * run + i % 8;
        const unsigned code = words[i / 8].at[k / word_depth] >> k % word_depth * bits & ((1U << bits) - 1);
        const float2 own = scaling(i / 8, k / word_depth);
        weights[i / 8][i % 8] = (__uint_as_float(0x4b000000 | code) - 8388608.0F - own.y) * own.x;
      }
#pragma unroll
      for (int row = 0; row < most_rows; ++row) {
        const auto elements = Elements<Operand, 8>::load(x + min(row, rows - 1) * row_pitch + 32 * run);
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[row][i / 8] += weights[i / 8][i % 8] * elements[i % 8];
      }
    }
  }

  INLINE void store(float* to) const {
#pragma unroll
    for (int i = 0; i < 2 * most_rows; ++i) {
      const float sum = reduce_across<4>(sums[i / 2][i % 2], [](float a, float b) { return a + b; });
      if (threadIdx.x % 4 == 0) to[8 * i + threadIdx.x % 32 / 4] = sum;
    }
  }

  float sums[most_rows][2] = {};
};

/// Eight of a row of the bias or the residual.
struct Terms {
  INLINE void load(const Type::Stored* row, int column) {
    if constexpr (width % 8 == 0) {
      whole = Elements<Type, 8>::load(row + column);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) single[i] = column + i < width ? row[column + i] : 0;
    }
  }
  INLINE float operator[](int i) const { return width % 8 == 0 ? whole[i] : Type::decode(single[i]); }

  Elements<Type, 8> whole;
  Type::Stored single[8];
};

extern "C" __global__ void __launch_bounds__(32 * warps, most_rows == 1 && on_tensor_cores ? 4 : 1)
    streaming(Late<const Source::Stored> late_x, Input<1, unsigned char> constant_weights,
              Late<const Type::Stored> late_bias, Late<const Type::Stored> late_residual, GainInput gain,
              ShiftInput shift, Late<Result::Stored> late_out, Late<Reports> overflow_reports, int guard, int height,
              int rows_in_pass, int64 x_pitch GENERATED_PARAMETERS) {
  extern __shared__ __align__(16) unsigned char shared[];
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  unsigned char* const ring = shared + warp * stages * stage_bytes;
  auto* const partial = reinterpret_cast<float*>(shared + warps * stages * stage_bytes);  // [2][warp][row][16]
  auto* const staged = reinterpret_cast<Type::Stored*>(partial + 2 * warps * most_rows * 16);
  const int first_row = blockIdx.y * rows_in_pass;
  const int rows = most_rows == 1 ? 1 : min(rows_in_pass, height - first_row);

  const unsigned char* const weights = constant_weights.early();
  release_successor();
  constexpr int row_threads = most_rows == 1 ? 32 * warps : 32;
  const RowNorm<row_threads> norm(gain.early(), shift.early());
  Cursor fetching;
#pragma unroll
  for (int stage = 0; stage < stages; ++stage, fetching.advance()) {
    // Two at a time: all at once would queue ahead of the loads of the kernel that is still running.
    await_copies<1>();
    fetch(ring + stage * stage_bytes, weights, fetching);
  }
  constexpr int padding = (steps * step_depth - depth) / 8;
  for (int row = warp; row < rows; row += warps) {
    for (int i = lane; i < padding; i += 32) stage_elements(staged + row * row_pitch, depth + 8 * i, {});
  }

  const Waited waited = await_predecessor();
  if (blockIdx.x >= rounds) return;
  const Source::Stored* const x = late_x.after(waited) + first_row * x_pitch;
  GENERATED_FUNCTION;
  // These threads finish the results, eight each.
  constexpr int halves = gated ? 2 : 1;
  const int own_row = threadIdx.x / (round_width / 8);
  const int own_start = threadIdx.x % (round_width / 8) * 8;
  Terms bias[halves];
  Terms residual[halves];
  const auto finishes = [&](int round) { return own_row < rows && round * round_width + own_start < result_width; };
  const auto load_terms = [&](int round) {
    if (!finishes(round)) return;
#pragma unroll
    for (int half = 0; half < halves; ++half) {
      const int column = round * round_width + own_start + half * result_width;
      if (has_bias) bias[half].load(late_bias.after(waited), column);
      if (has_residual) {
        residual[half].load(late_residual.after(waited) + static_cast<int64>(first_row + own_row) * width, column);
      }
    }
  };
  load_terms(blockIdx.x);

  if constexpr (normalises) {
    for (int row = threadIdx.x / row_threads; row < rows; row += 32 * warps / row_threads) {
      norm.apply(x + row * x_pitch,
                 [&](int k, const float (&values)[8]) { stage_elements(staged + row * row_pitch, k, values); });
    }
  } else {
    constexpr int batch = 4;  // loads in flight
    for (int first = threadIdx.x; first < rows * (depth / 8); first += batch * 32 * warps) {
      Elements<Source, 8> loaded[batch];
#pragma unroll
      for (int i = 0, item = first; i < batch; ++i, item += 32 * warps) {
        loaded[i] = Elements<Source, 8>::load(x + item / (depth / 8) * x_pitch + item % (depth / 8) * 8,
                                              item < rows * (depth / 8));
      }
#pragma unroll
      for (int i = 0, item = first; i < batch; ++i, item += 32 * warps) {
        if (item >= rows * (depth / 8)) break;
        float values[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) values[j] = loaded[i][j];
        stage_elements(staged + item / (depth / 8) * row_pitch, item % (depth / 8) * 8, values);
      }
    }
  }
  __syncthreads();

  int stage = 0;
  for (int round = blockIdx.x, parity = 0; round < rounds; round += gridDim.x, parity ^= 1) {
    Sums<Type, on_tensor_cores> sums;
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      unsigned char* const own = ring + stage * stage_bytes;
      const int step = turn * ways + warp % ways;
      await_copies<stages - 1>();
      __syncwarp();
      if (steps % ways == 0 || step < steps) {
#pragma unroll
        for (int piece = lane % 4, i = 0; i < 2; piece += 4, ++i) {
          const auto words_of = [&](int column) {
            return load_vector<4>(reinterpret_cast<const unsigned*>(own + piece_in_stage(column, piece)));
          };
          sums.add({words_of(lane / 4), words_of(lane / 4 + 8)},
                   staged + step * step_depth + i * 4 * piece_depth + lane % 4 * 8, rows,
                   [&](int half, int word) { return scaling_of(own, step, lane / 4 + 8 * half, piece, word); });
        }
      }
      __syncwarp();
      fetch(own, weights, fetching);
      fetching.advance();
      stage = stage + 1 == stages ? 0 : stage + 1;
    }
    float* const all = partial + parity * warps * most_rows * 16;
    sums.store(all + warp * most_rows * 16);
    __syncthreads();
    if (!finishes(round)) continue;

    float values[halves][8] = {};
#pragma unroll
    for (int half = 0; half < halves; ++half) {
#pragma unroll
      for (int way = 0; way < ways; ++way) {
        const int from = (own_start / 16 * halves + half) * ways + way;
        const auto some = load_vector<8>(all + (from * most_rows + own_row) * 16 + own_start % 16);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[half][i] += some.at[i];
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[half][i] =
            activate(values[half][i] + (has_bias ? bias[half][i] : 0) + (has_residual ? residual[half][i] : 0));
      }
    }
    const int column = round * round_width + own_start;
    float computed[8];
    if (has_epilogue) epilogue(first_row + own_row, column / 8, values[0], values[halves - 1], computed);
    const float (&results)[8] = has_epilogue ? computed : values[0];
    if (guard != 0) check_range(results, overflow_reports.after(waited), guard);
    auto* const out = late_out.after(waited) + static_cast<int64>(first_row + own_row) * result_width + column;
    if constexpr (width % 8 == 0) {
      store_elements<Result, 8>(out, results);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (column + i < width) out[i] = Result::encode(results[i]);
      }
    }
    load_terms(round + gridDim.x);
  }
}
