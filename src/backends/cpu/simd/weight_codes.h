// The inner loops of a product whose weights are quantised by blocks.
#pragma once

#include "backends/cpu/simd/routines.h"

namespace propfan::cpu {

/// The weights of a few columns of a product, in lines that have one 32-bit word for each column. A block is
///
///     | a line of float scales | a line of float zero points, if any | block_words lines of codes |
///
/// and the last block may have fewer lines of codes. A word holds its column's next codes, the first in its low bits.
struct CodePanel {
  Index bits = 4;
  Index words = 0;  // of codes, in a column
  Index block_words = 0;
  bool has_zero_points = false;
  const float* data = nullptr;

  [[nodiscard]] Index codes_in_word() const { return 32 / bits; }
  [[nodiscard]] Index blocks() const { return divide_up(words, block_words); }
  [[nodiscard]] Index head_lines() const { return has_zero_points ? 2 : 1; }
  [[nodiscard]] Index lines() const { return words + (blocks() * head_lines()); }
  /// Of a row of the left operand, padded with zeros.
  [[nodiscard]] Index padded_depth() const { return round_up(words * codes_in_word(), 16); }
};

/// What goes with a block of a row of the left operand that was rounded to int8.
struct LeftBlock {
  float scale;
  float sum;           // of its real values
  std::int32_t start;  // minus the sum of its codes times the weights' middle code
};

/// Where the product of some rows and one panel goes.
struct CodeResult {
  Destination to;
  Index stride = 0;
  Index rows = 0;
  Index columns = 0;
};

struct WeightCodeRoutines {
  Index panel_width;  // it divides Routines::panel_width
  /// The rows of `left` are padded.
  void (*multiply_floats)(const CodePanel& panel, const float* left, const CodeResult& result);
  /// Writes the weights from depth `first`, which starts a word, as `depth` rows of `columns` floats, in whole vectors.
  void (*widen)(const CodePanel& panel, Index first, Index depth, Index columns, float* to, Index stride);

  /// The most bits of weights that the two below take; 0 where floats are as fast.
  Index most_integer_bits;
  /// Rounds a row to int8 by blocks. The codes are padded, and in the order in which `multiply_bytes` reads them.
  void (*round_left)(const CodePanel& panel, const float* row, Index depth, std::int8_t* codes, LeftBlock* blocks);
  void (*multiply_bytes)(const CodePanel& panel, const std::int8_t* left, const LeftBlock* blocks,
                         const CodeResult& result);
};

/// For the instruction set of `simd`.
WeightCodeRoutines weight_code_routines(const Routines& simd);
WeightCodeRoutines weight_code_routines(InstructionSet set);

}  // namespace propfan::cpu
