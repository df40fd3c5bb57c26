// The products of a Recurrence. A team of blocks takes some rows of the batch through all steps. Each block keeps the
// weights of its own units in registers, and for each product hands its units of the left operand to the whole team.
// Needs: Weight; tensor_cores; in_cluster (else a team of several uses a board); hidden; units
// (a block's); team; most_rows. A cell is a row and a unit: `row * units + unit`.
#pragma once

#include "board.cuh"
#include "mma.cuh"
#if HAS_CLUSTERS
#include "hopper.cuh"
#endif

/// With no branch, so that a cell's gates overlap. The division is good to two units in the last place.
template <>
INLINE auto propfan::scalar::sigmoid<float>(float x) {
  return __fdividef(1, 1 + expf(-x));
}

constexpr int threads = 256;
constexpr int per_word = 4 / sizeof(Weight::Stored);
constexpr int per_piece = 4 * per_word;  // a piece is 16 bytes
constexpr int row_pieces = team * units / per_piece;
constexpr int buffers = in_cluster ? 2 : 1;  // a block of a cluster may be one step ahead of another
constexpr int padded_rows = tensor_cores ? (most_rows + 7) / 8 * 8 : most_rows;

extern __shared__ uint4 shared[];

INLINE int member() { return static_cast<int>(blockIdx.x % team); }

/// The same value, which the compiler must now keep in a register. It would otherwise work it out again in every step,
/// from special registers that are slow to read. Whole warps call it.
INLINE unsigned kept(unsigned value) { return __shfl_sync(~0U, value, static_cast<int>(threadIdx.x % 32)); }

template <class T>
INLINE T* kept(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(kept(shared_address(pointer))));
}

/// A number as it lies in an operand.
INLINE unsigned operand_bits(Weight::Stored stored) {
  unsigned bits = stored;
  if constexpr (per_word == 1) bits = __float_as_uint(stored);
  if constexpr (per_word == 1 && tensor_cores) bits = round_to_tf32(bits);
  return bits;
}

/// A warp has Tiles tiles of 16 of the block's Gates * units columns, for Chunks chunks of 16 words of the depth;
/// Splits warps share the depth (split-K). Stride is the pieces between the operand's rows, and its memory starts at
/// piece Start.
template <int Gates, int Tiles, int Chunks, int Splits, int Stride, int Start>
class Product {
 public:
  explicit INLINE Product(int rows)
      : rows_(rows),
        thread_(kept(threadIdx.x) % threads),
        first_unit_(static_cast<int>(kept(member() * units))),
        memory_(kept(shared + Start)),
        left_(kept(operand() + first_piece() + (tensor_cores ? lane() / 4 * Stride : 0))),
        sums_(kept(partial(0, split(), tensor_cores ? lane() % 4 * 2 : 0) + first_column() +
                   (tensor_cores ? lane() / 4 : lane()))) {
    for (unsigned i = thread_; i < buffers * operand_pieces; i += threads) operand()[i] = {};
#if HAS_CLUSTERS
    if (in_cluster && thread_ < buffers) {
      barrier_init(barrier() + 8 * thread_, 1);
      publish_barriers();
    }
#endif
  }

  /// The board has room for the team's operand in each step, `step` pieces apart.
  INLINE void use_board(uint4* board, int64 step) {
    board_ = board;
    board_step_ = step;
  }

  /// From [hidden, Gates * hidden].
  INLINE void load(const Weight::Stored* weights) {
    constexpr bool is_whole = Splits * Chunks * 16 * per_word == hidden;
    const int first = first_piece() * per_piece;
#pragma unroll
    for (int half = 0; half < 2 * Tiles; ++half) {
      const int column = first_column() + (tensor_cores ? 8 * half + lane() / 4 : (8 * half) ^ lane() % 16);
      const int unit = first_unit_ + column % units;
      const bool is_real = column < Gates * units && unit < hidden;
      const Weight::Stored* from = weights + ((first * Gates + column / units) * hidden + unit);
#pragma unroll
      for (int word = 0; word < 4 * Chunks; ++word) {
        unsigned bits = 0;
#pragma unroll
        for (int part = 0; part < per_word; ++part) {
          const int depth = (word / 4 * 16 + word % 4) * per_word + part;
          const bool is_wanted = is_real && (is_whole || first + depth < hidden);
          bits |= operand_bits(is_wanted ? from[depth * Gates * hidden] : Weight::Stored{}) << 16 * part;
        }
        weights_[half][word] = bits;
      }
    }
  }

  /// Whole warps call it, with consecutive cells, of which those past the last row are dropped.
  INLINE void publish(int cell, float value) const {
    const int row = cell / units;
    const unsigned unit = first_unit_ + cell % units;
    unsigned bits = unit < hidden ? operand_bits(Weight::encode(value)) : 0;
    if constexpr (team == 1) {
      auto* to = reinterpret_cast<Weight::Stored*>(operand() + row * Stride) + unit;
      if (row < rows_) memcpy(to, &bits, sizeof(*to));
      return;
    }
    if constexpr (per_word == 2) bits |= __shfl_down_sync(~0U, bits, 1) << 16;
    const auto word = [&](int index) { return __shfl_sync(~0U, bits, index * per_word, per_piece); };
    const uint4 piece = {word(0), word(1), word(2), word(3)};
    if (row >= rows_) return;
    if constexpr (in_cluster) {
      const unsigned place = shared_address(operand() + row * Stride + unit / per_piece);
#pragma unroll
      for (int first = 0; first < team; first += per_piece) {
        if (const int rank = first + lane() % per_piece; rank < team) send(piece, place, rank);
      }
    } else if (lane() % per_piece == 0) {
      post(board_ + row * row_pieces + unit / per_piece, piece);
    }
  }

  /// Every thread calls it, after the block has published all its cells.
  INLINE void multiply() {
    collect();
    if constexpr (tensor_cores) {
#pragma unroll 1
      for (int row = 0; row < rows_; row += 8) multiply_eight(row);
    } else {
      if (rows_ % 2 != 0) multiply_rows<1>(0);
#pragma unroll 1
      for (int row = rows_ % 2; row < rows_; row += 2) multiply_rows<2>(row);
    }
    __syncthreads();
    ++turn_;
  }

  /// Of the last `multiply`.
  INLINE float sum(int cell, int gate) const {
    const float* from = partial(turn_ + 1, 0, min(cell / units, rows_ - 1)) + gate * units + cell % units;
    float total = *from;
#pragma unroll
    for (int split = 1; split < Splits; ++split) total += from[split * padded_rows * partial_stride];
    return total;
  }

 private:
  static constexpr int operand_pieces = padded_rows * Stride;
  static constexpr int partial_stride = threads / 32 / Splits * Tiles * 16 + 4;  // keeps a tile's rows in other banks

  INLINE int lane() const { return static_cast<int>(thread_ % 32); }
  INLINE int split() const { return static_cast<int>(thread_ / 32 % Splits); }
  INLINE int first_column() const { return static_cast<int>(thread_ / 32 / Splits) * Tiles * 16; }
  /// The thread has this piece of the depth, and every fourth after it.
  INLINE int first_piece() const { return split() * Chunks * 4 + (tensor_cores ? lane() % 4 : lane() / 8); }

  INLINE unsigned barrier() const { return shared_address(memory_) + 8 * (turn_ % buffers); }
  INLINE uint4* operand() const { return memory_ + 1 + turn_ % buffers * operand_pieces; }
  INLINE float* partial(unsigned turn, int split, int row) const {
    auto* all = reinterpret_cast<float*>(memory_ + 1 + buffers * operand_pieces);
    return all + ((turn % buffers * Splits + split) * padded_rows + row) * partial_stride;
  }

  /// The thread's own places, for the rows from `row` on.
  INLINE uint4* own_left(int row) const { return left_ + turn_ % buffers * operand_pieces + row * Stride; }
  INLINE float* own_sums(int row) const {
    return sums_ + (turn_ % buffers * Splits * padded_rows + row) * partial_stride;
  }

  INLINE void send(const uint4& piece, unsigned place, int rank) const {
#if HAS_CLUSTERS
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
            in_block(place, rank)),
        "r"(in_block(barrier(), rank)), "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w)
        : "memory");
#endif
  }

  /// Waits until the whole operand is in shared memory.
  INLINE void collect() {
    const int count = rows_ * row_pieces;
#if HAS_CLUSTERS
    if constexpr (in_cluster) {
      if (thread_ == threads - 1) barrier_expect(barrier(), 16 * count);
      barrier_wait(barrier(), turn_ / 2 % 2);
      return;
    }
#endif
    if constexpr (team > 1) {
      int first = static_cast<int>(thread_);
      if constexpr (most_rows * row_pieces > 2 * threads) {
        for (; count - first / threads * threads > 2 * threads; first += 8 * threads) fetch<8>(first, count);
      }
      fetch<2>(first, count);
      board_ += board_step_;
    }
    __syncthreads();
  }

  template <int Count>
  INLINE void fetch(int first, int count) const {
    uint4 pieces[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) pieces[i] = {first + i * threads < count ? blank : 0};
    for (bool waits = true; waits;) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (is_blank(pieces[i])) pieces[i] = look(board_ + first + i * threads);
      }
      waits = false;
#pragma unroll
      for (int i = 0; i < Count; ++i) waits |= is_blank(pieces[i]);
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int place = first + i * threads;
      if (place < count) operand()[place / row_pieces * Stride + place % row_pieces] = pieces[i];
    }
  }

  template <int Rows>
  INLINE void multiply_rows(int first) const {
    float sums[Rows][2 * Tiles] = {};
#pragma unroll
    for (int step = 0; step < Chunks * Rows; ++step) {
      const int row = step % Rows;
      const int word = step / Rows * 4;
      const Vector<float, 4> left = load_vector<4>(reinterpret_cast<float*>(own_left(first + row) + word));
#pragma unroll
      for (int i = 0; i < 4 * 2 * Tiles; ++i) {
        const int half = i % (2 * Tiles);
        const int part = i / (2 * Tiles);
        sums[row][half] = fmaf(__uint_as_float(weights_[half][word + part]), left.at[part], sums[row][half]);
      }
    }
    // Lanes 8 apart have a tile's halves the other way round, so lane i ends with column i % 16. A choice by the lane
    // here would let the compiler make two loops, and shuffles between those are very slow.
    float totals[Rows * Tiles];
#pragma unroll
    for (int i = 0; i < Rows * Tiles; ++i) {
      const float* pair = &sums[i / Tiles][i % Tiles * 2];
      totals[i] = pair[0] + __shfl_xor_sync(~0U, pair[1], 8);
      totals[i] += __shfl_xor_sync(~0U, totals[i], 16);
    }
#pragma unroll
    for (int i = 0; i < Rows * Tiles; ++i) {
      asm volatile("{.reg .pred low; setp.lt.s32 low, %2, 16; @low st.shared.f32 [%0], %1;}" ::"r"(
                       shared_address(own_sums(first + i / Tiles) + i % Tiles * 16)),
                   "f"(totals[i]), "r"(lane())
                   : "memory");
    }
  }

  /// The weights are the instruction's left operand. Any order of the depth will do, if both operands have it.
  static INLINE void accumulate(float (&sums)[4], const unsigned* top, const unsigned* bottom, unsigned first,
                                unsigned second) {
    multiply_fragments(Weight{}, sums, {top[0], bottom[0], top[1], bottom[1]}, first, second);
  }

  INLINE void multiply_eight(int row) const {
    constexpr int ways = Tiles <= 2 ? 2 : 1;  // enough sums that an instruction need not wait for the last
    float sums[Tiles][ways][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < Chunks; ++chunk) {
      const uint4 left = own_left(row)[4 * chunk];
#pragma unroll
      for (int i = 0; i < 2 * Tiles; ++i) {
        const int tile = i % Tiles;
        const int word = 4 * chunk + i / Tiles * 2;
        accumulate(sums[tile][i / Tiles % ways], &weights_[2 * tile][word], &weights_[2 * tile + 1][word],
                   i < Tiles ? left.x : left.z, i < Tiles ? left.y : left.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * Tiles; ++i) {
      float* to = own_sums(row + i % 2) + i / 2 * 8;
      *to = ways == 1 ? sums[i / 4][0][i % 4] : sums[i / 4][0][i % 4] + sums[i / 4][ways - 1][i % 4];
    }
  }

  unsigned weights_[2 * Tiles][4 * Chunks];
  int rows_;
  uint4* board_ = nullptr;
  int64 board_step_ = 0;
  unsigned turn_ = 0;
  unsigned thread_;
  int first_unit_;
  uint4* memory_;
  uint4* left_;
  float* sums_;
};

/// Due after the Products are made, and again before the kernel ends.
INLINE void meet_team() {
#if HAS_CLUSTERS
  if constexpr (in_cluster) return cluster_sync();
#endif
  __syncthreads();
}
