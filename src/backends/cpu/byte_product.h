// What the ways to compute an 8-bit MatMul or Conv share.
#pragma once

#include "backends/cpu/tiling.h"
#include "backends/cpu/weights.h"

namespace propfan::cpu {

/// What a node that `has_byte_kernel` computes, whichever of the two forms it has.
struct ByteProblem {
  ByteProblem(const Routines& simd, const ir::Node& node);

  [[nodiscard]] bool is_depthwise() const { return groups > 1 && groups == columns && channels == 1; }

  const ir::Node& product;  // its core
  const Tensor& weights;
  const std::int32_t* weight_zeros = nullptr;  // by column
  bool has_signed_codes;
  Index columns;
  Index groups;
  Index channels;  // of a group
  Index taps;
  /// Which of the node's inputs each is.
  std::optional<std::size_t> zero, offsets, scale, bias, residual;
  ByteEpilogue epilogue;
};

/// Weights in panels, with the kernel that reads them.
///
/// Narrow groups are put together in blocks that fill a vector, with zeros where a column meets another group's
/// channels. A column's weights come in stretches that lie side by side in the left operand, each of whole words.
///
/// AVX2's product of bytes can saturate if two neighbouring weights add up to more than 128. Where few do, the second
/// of them spills into an extra row at the end of its panel, which meets the same word of the left operand again.
struct ByteWeights {
  static constexpr Index word_bytes = 4;

  struct Panel {
    Index first_column;
    Index columns;
    Index first_channel;             // of the left operand
    Index start = 0;                 // in bytes
    std::vector<Index> spills = {};  // for each extra row, the row that it is from
  };

  const ByteRoutines* simd;
  Index stretch_taps = 1;  // the taps in a stretch
  Index stretch_bytes = 0;
  Index depth = 0;  // the bytes of a column, without spills
  std::vector<Panel> panels = {};
  Packed memory = {};
  std::vector<std::int32_t> zeros = {};  // by column; none if the packed weights are centred
  bool cuts_codes = false;               // whether the left operand is cut off instead, to stay exact
};

/// For the best kernel that multiplies the weights as they are.
ByteWeights pack_direct(const Resources& resources, const ByteProblem& problem, bool has_low_codes);

/// Writes the `count` numbers that stand for one column's weights.
using ColumnReader = std::function<void(Index column, std::int16_t* to)>;
/// For Routines::bytes. `form` tells apart the ways to pack one node's weights.
ByteWeights pack_transformed(const Resources& resources, const ByteProblem& problem, std::string_view form, Index count,
                             const ColumnReader& read);

/// All of a task's product but its rows and runs.
BytePanelProduct panel_product(const ByteProblem& problem, const ByteWeights& weights, const Arguments& arguments,
                               Index panel);

bool suits_byte_winograd(const ByteRoutines& simd, const ir::Node& node, SymbolValues typical);
KernelPtr make_byte_winograd(const Resources& resources, const ir::Node& node);

}  // namespace propfan::cpu
