// The vectorised inner loops. They are compiled once for each instruction set, run on one thread, and know nothing of
// graphs. Sizes and strides count floats.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "propfan/data_type.h"

namespace propfan::ir {
enum class Scalar : std::uint8_t;
}

namespace propfan::cpu {

using Index = std::int64_t;

constexpr Index line_floats = 16;  // in a cache line

constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

enum class InstructionSet : std::uint8_t { baseline, avx2, avxvnni, avx512 };

/// Computes `count` results from as many elements of each operand. An operand of its type may be the result itself.
using MapFunction = void (*)(const void* const* operands, void* result, Index count);
/// Changes `rows` rows of `columns` numbers in place.
using ActivationFunction = void (*)(float* data, Index rows, Index columns, Index stride);

/// The usual two are applied in registers, the others to each tile while it is in the cache.
struct Activation {
  enum class Clamp : std::uint8_t { none, relu, relu6 };
  Clamp clamp = Clamp::none;
  ActivationFunction function = nullptr;
};

/// Where a result goes and what happens to it on the way: activation(sum + bias + residual).
struct Destination {
  float* data = nullptr;
  const float* bias = nullptr;      // by column, or null
  const float* residual = nullptr;  // laid out as `data`, or null
  Activation activation = {};

  /// The same, starting `row_offset` floats and `column` columns further on.
  [[nodiscard]] Destination at(Index row_offset, Index column) const {
    return {data + row_offset + column, bias != nullptr ? bias + column : nullptr,
            residual != nullptr ? residual + row_offset + column : nullptr, activation};
  }
};

/// The rows that the matrix kernel holds in registers at once.
constexpr Index tile_rows = 6;

/// A stretch of a row of the left operand. A matrix's row is one; a convolution's has one for each row of its window.
struct Run {
  Index offset = 0;
  Index length = 0;
  Index tap = 0;  // its bit in PanelProduct::outside
};

/// Some rows of the left operand times packed panels of the right. Each tile of rows goes through all the panels.
struct PanelProduct {
  std::span<const float* const> rows;
  std::span<const Run> runs;
  const void* panel = nullptr;  // for each element of the runs: `columns` numbers, padded to whole vectors
  Index columns = 0;            // further panels than the first follow it, each after Routines::panel_width
  Destination to;
  Index stride = 0;                          // between the rows of `to`
  bool resumes = false;                      // `to` holds the sum so far, bias included
  bool finishes = true;                      // residual and activation are due
  std::span<const std::byte> upcoming = {};  // fetched into the cache meanwhile
  /// Null, or for each row the runs that lie in the padding. Those are read from `zeros`.
  const std::uint64_t* outside = nullptr;
  const float* zeros = nullptr;
  /// Or, for one full panel, a 16-bit type that has a widening. Then `widened` has room for that panel in float32.
  DataType panel_type = DataType::float32;
  float* widened = nullptr;
};

/// activation(sum * scale + bias + residual * residual_scale) * result_factor. For a byte, that is rounded, shifted by
/// `result_zero` and saturated. An int32 is the sum itself. ir::ProductTerms explains `code_scale`.
struct ByteEpilogue {
  Activation activation;
  float code_scale = 0;
  float code_shift = 0;
  DataType residual_type = DataType::undefined;  // or int8, float16 or float32
  float residual_scale = 1;
  DataType result_type = DataType::float32;  // or int8, uint8 or int32
  float result_factor = 1;
  float result_zero = 0;
  Index stride = 0;  // between the rows of the residual and of the result
};

/// What ByteRoutines::cut_left has cut off from four neighbours in a row.
struct Excess {
  std::int32_t word;
  std::uint16_t step;  // in the depth, by words
  std::uint16_t row;
};

/// A PanelProduct of small integers. Its runs count bytes, in multiples of 4. Each sum is that of
/// (left - left_zero) * (weight - weight_zero), plus an offset, and wraps as an int32 does.
struct BytePanelProduct {
  std::span<const std::uint8_t* const> rows = {};
  std::span<const Run> runs = {};
  std::span<const Excess> excesses = {};  // by row
  /// Rows of 4 bytes for each column, padded to whole vectors: first the int32 sum of its weights less their zero
  /// point, then the weights.
  const std::int8_t* panel = nullptr;
  const std::int8_t* upcoming = nullptr;
  Index columns = 0;
  std::int32_t left_zero = 0;
  const std::int32_t* weight_zeros = nullptr;  // may be null, and must be unless the weights have 8 bits
  const std::int32_t* row_sums = nullptr;      // needed with those
  const std::int32_t* offsets = nullptr;       // may be null
  const float* scales = nullptr;
  const float* biases = nullptr;
  const void* residual = nullptr;
  void* result = nullptr;
  Index first = 0;  // the element of the residual and of the result at which it starts
  ByteEpilogue epilogue;
};

struct ByteRoutines {
  Index lanes;
  Index panel_width;
  Index left_bytes;    // 1: unsigned, so signed codes rise by 128; 2: the codes' own values
  Index weight_bytes;  // signed
  void (*multiply)(const BytePanelProduct& product);
  void (*prepare_left)(const void* from, bool is_signed, std::uint8_t* to, Index count);
  // For Winograd's 4x4 tiles, where the operands have 16 bits; else null.
  /// From 6x6 pixels to the 36 places of a tile. `channels` is a multiple of 2 * lanes.
  void (*transform_tile)(const std::int8_t* corner, Index channels, Index line_stride, std::uint8_t* to) = nullptr;
  /// The rows are tiles of images of that size, from `first_tile` on. The one run is a place, and each follows the
  /// last. The sums must stay below 2^25.
  void (*multiply_tiles)(const BytePanelProduct& product, Index first_tile, Index height, Index width) = nullptr;
  // For signed codes, where `multiply` saturates if two products add up to 2^15; else null.
  /// A `prepare_left` of whole words, after which no two neighbours add up to more than 256.
  void (*cut_left)(const std::uint8_t* from, std::uint8_t* to, Index count) = nullptr;
  /// Lists what that cuts off from these rows.
  Index (*find_excesses)(std::span<const std::uint8_t* const> rows, std::span<const Run> runs, Excess* to) = nullptr;
  /// Null unless the weights have 8 bits.
  void (*sum_rows)(std::span<const std::uint8_t* const> rows, std::span<const Run> runs, std::int32_t* to) = nullptr;
};

/// Between the taps of packed weights. An odd number of cache lines spreads them over the cache's sets.
constexpr Index depthwise_weight_stride(Index channels) { return round_up(channels, line_floats) | line_floats; }

/// One row of the result of a convolution whose groups have as many outputs as inputs, and lie within a vector.
struct DepthwiseRow {
  const float* input = nullptr;    // the first row of the window that is not padding
  const float* weights = nullptr;  // [rows, passes, taps, channels], starting at that row
  Index rows = 0;
  Index row_stride = 0;
  Index taps = 0;
  Index stride = 1;
  Index dilation = 1;
  Index before = 0;
  Index input_width = 0;
  Index output_width = 0;
  Index group = 1;        // its channels; in pass p, input i of a group meets the weight for output i + p + 1
  Index channels = 0;     // between pixels
  Index count = 0;        // the channels to compute
  bool is_large = false;  // whether the tensors are far from fitting the core's own caches
  Destination to;
};

enum class Reduction : std::uint8_t { add, min, max };

enum class AxisWork : std::uint8_t { total, running_total, first_place, last_place };
/// Works along `length` rows that are `stride` elements apart, on each of `columns` neighbouring columns by itself.
/// A running total is laid out as the operand, and places are int64. There is at least one row, and fewer than 2^31.
using AxisFunction = void (*)(const void* x, void* y, Index length, Index stride, Index columns);
constexpr Index most_axis_columns = 256;

/// One entry in each for every point of the result.
struct GatherTerm {
  const Index* rows;
  const float* weights;
  const std::uint8_t* used;  // or null for all
};
constexpr Index most_gather_terms = 64;

struct Routines {
  const char* name;
  Index lanes;        // floats in a vector
  Index panel_width;  // columns in a full panel

  // multiply.cpp
  void (*multiply)(const PanelProduct& product);

  // transpose.cpp
  /// Packs `depth` x `columns` numbers as PanelProduct::panel.
  void (*pack_panel)(const float* from, Index depth_stride, Index column_stride, Index depth, Index columns, float* to);
  /// to[column * to_stride + row] = from[row * from_stride + column]. It moves any 32-bit numbers unchanged.
  void (*transpose)(const float* from, Index from_stride, float* to, Index to_stride, Index rows, Index columns);

  // dot.cpp. All null where floats are as fast.
  ByteRoutines bytes;
  ByteRoutines narrow_bytes;  // 8 bits on both sides, even where that can saturate
  /// Each run is a tap, with a byte for each column, and it reads whole vectors. A weight has a word to itself.
  ByteRoutines depthwise_bytes;

  // codes.cpp
  /// Replaces each byte by that entry of a table of 256.
  void (*look_up)(const std::uint8_t* table, const std::uint8_t* from, std::uint8_t* to, Index count);
  /// The largest of at least one row, element by element.
  void (*largest_bytes)(std::span<const std::uint8_t* const> rows, Index columns, bool is_signed, std::uint8_t* to);

  // convolve.cpp
  /// The sum of the squares of `count` numbers.
  float (*energy)(const float* x, Index count);
  void (*depthwise)(const DepthwiseRow& row);

  // functions.cpp and integers.cpp. The first three give null for what they have no vector code for.
  MapFunction (*find_function)(ir::Scalar op);
  MapFunction (*find_integer_map)(ir::Scalar op, DataType type);  // int64 or boolean
  MapFunction (*find_integer_cast)(DataType from, DataType to);
  /// As the Scalar `check_index`; false if any is out of range.
  bool (*wrap_indices)(const Index* indices, const Index* sizes, Index* to, Index count);

  // axes.cpp
  /// Null for another type than float32, int32 and int64, and for the totals of floats that `reduce_row` has.
  AxisFunction (*find_axis_function)(AxisWork work, ir::Scalar op, DataType type);
  /// How many numbers from the start are sure not to be sorted before `bound`. It looks at whole vectors only.
  Index (*skip_beaten)(const float* x, Index count, float bound, bool descending);
  /// The start and the end of what is left without the numbers at both ends that are `low` or less.
  std::array<Index, 2> (*trim)(const float* x, Index count, float low);

  // gathers.cpp
  /// For each point from `first` up to `end`, the weighted sum of rows of a table [size, columns]. Negative indices
  /// wrap, and one that is out of range makes it return false.
  bool (*sum_gathers)(std::span<const GatherTerm> terms, const float* table, Index size, Index columns, Index first,
                      Index end, float* y);

  // vectors.cpp. The first four give null for what they have no vector code for.
  MapFunction (*find_map)(ir::Scalar op);
  ActivationFunction (*find_activation)(ir::Scalar op);
  MapFunction (*find_widening)(DataType from);
  MapFunction (*find_narrowing)(DataType to);
  /// Whole chains of Maps, with the same roundings. The second operand is a few floats, the same for every element.
  MapFunction decode_int8;  // (x + numbers[0]) * numbers[1]
  MapFunction decode_uint8;
  MapFunction
      encode_byte;  // min(max(round(x / numbers[0]) + numbers[1], numbers[2]), numbers[3]); the limits are small
  /// `encode_byte` of the sum of two `decode_int8`. The third operand has the numbers of the three, in that order.
  MapFunction add_codes;
  /// By the type, `encode_byte` with whole operands for the divisor and the shift, and the type's own limits.
  MapFunction encode_int8;
  MapFunction encode_uint8;
  /// The least and the greatest of at least one number. A NaN makes both NaN.
  std::array<float, 2> (*extremes)(const float* x, Index count);
  void (*fill)(float* to, Index count, float number);
  void (*scale)(float* data, Index count, float factor);
  /// `scale` and `bias` may be null.
  void (*normalise)(const float* x, const float* scale, const float* bias, float* y, Index rows, Index count,
                    float epsilon, bool centre);
  /// Without `denormals`, results below 2e-38 are 0.
  void (*softmax)(const float* x, float* y, Index count, bool log, bool denormals);
  /// Turns scores into exp(score * scale + mask - largest) and returns their sum, which is 0 if all are -inf. The row
  /// has room for whole vectors; the mask may be null. Where it is `replacing` or less, it stands in for the score.
  float (*weigh_scores)(float* scores, const float* mask, Index count, float scale, std::optional<float> replacing);
  double (*reduce_row)(Reduction op, const float* x, Index count);
  /// Combines at least one row, element by element, and multiplies by `factor`. `y` may be one of the rows.
  void (*reduce_rows)(Reduction op, std::span<const float* const> rows, Index columns, float factor, float* y);
};

/// The columns of as many whole panels of that depth as stay in the first cache level, but of one at least.
inline Index columns_in_first_level(const Routines& simd, Index depth) {
  constexpr Index most_floats = 4 << 10;
  return std::max<Index>(most_floats / std::max<Index>(depth * simd.panel_width, 1), 1) * simd.panel_width;
}

/// For the best instruction set that this processor has and $PROPFAN_CPU_ISA allows.
const Routines& choose_routines();

void add_multiply_routines(InstructionSet set, Routines& routines);
void add_transpose_routines(InstructionSet set, Routines& routines);
void add_dot_routines(InstructionSet set, Routines& routines);
void add_code_routines(InstructionSet set, Routines& routines);
void add_convolve_routines(InstructionSet set, Routines& routines);
void add_function_routines(InstructionSet set, Routines& routines);
void add_integer_routines(InstructionSet set, Routines& routines);
void add_axis_routines(InstructionSet set, Routines& routines);
void add_gather_routines(InstructionSet set, Routines& routines);
void add_vector_routines(InstructionSet set, Routines& routines);

}  // namespace propfan::cpu
