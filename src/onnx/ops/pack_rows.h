// Brings the codes, scales and zero points of constant weights into the rows that a Dequantise reads.
#pragma once

#include "ir/quantised_rows.h"
#include "onnx/lowering.h"

namespace propfan::onnx {

/// Weights that are quantised by blocks along their rows. Only the order of each tensor's elements matters.
struct BlockedWeights {
  Dims rows;  // the axes before the quantised one
  std::int64_t columns = 0;
  std::int64_t bits = 4;
  std::int64_t block = 0;
  /// Whether the codes, and zero points that are no floats, fill bytes of uint8 from the low bits up. A zero point that
  /// is left out is then the middle code, and else 0.
  bool is_packed = false;
  Expr codes;  // a row may be longer than it need be
  Expr scales;
  Expr zero_points;  // may be null
};

struct PackedRows {
  Expr bytes;
  ir::Attributes attributes;

  /// Of `bytes`, or of some of its rows.
  [[nodiscard]] Expr dequantised(Expr rows, DataType type) const;
};

/// Nothing unless all parts are constants, of types and sizes that fit.
std::optional<PackedRows> pack_rows(const BlockedWeights& weights);

}  // namespace propfan::onnx
