// What the ways to compute an 8-bit MatMul or Conv share.
#pragma once

#include "backends/cpu/tiling.h"
#include "backends/cpu/weights.h"

namespace propfan::cpu {

/// Each panel has the offsets of its columns, and then its weights.
struct ByteWeights {
  static constexpr Index word_bytes = 4;

  Index columns;
  Index depth;  // in bytes, with the channels of each tap rounded up to whole words
  Packed panels;
  std::int8_t most_code = 127;  // of the left operand, if the kernel is to stay exact

  [[nodiscard]] Index start_of(Index column) const { return column * (word_bytes + depth); }
};

/// Writes one column's weights, each tap `tap_stride` numbers after the one before.
using ColumnReader = std::function<void(Index column, std::int16_t* to, Index tap_stride)>;

/// `form` tells apart the ways to pack one node's weights.
ByteWeights pack_bytes(const Resources& resources, const ByteRoutines& simd, const ir::Node& node,
                       std::string_view form, Index taps, const ColumnReader& read);

ByteEpilogue epilogue_of(const Routines& simd, const ir::Node& node);

/// All of a task's product but its rows and runs.
BytePanelProduct panel_product(const ByteRoutines& simd, const ByteWeights& weights, const ByteEpilogue& epilogue,
                               const Arguments& arguments, Index panel);

bool suits_byte_winograd(const ByteRoutines& simd, const ir::Node& node, SymbolValues typical);
KernelPtr make_byte_winograd(const Resources& resources, const ir::Node& node);

}  // namespace propfan::cpu
