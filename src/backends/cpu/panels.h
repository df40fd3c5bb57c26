// The matrix kernel's right operand, packed once: batch after batch, and in each panel after panel.
#pragma once

#include "backends/cpu/strided.h"
#include "backends/cpu/weights.h"

namespace propfan::cpu {

/// The right operands, as they lie before packing.
struct RightOperand {
  Axes batch;
  Axis depth;
  Axis columns;
};

/// A constant's numbers, as float32 or in a 16-bit float type that holds each of them exactly.
struct Panels {
  Packed memory;  // null if the operand is no constant
  DataType type = DataType::float32;

  [[nodiscard]] bool is_narrow() const { return type != DataType::float32; }
  [[nodiscard]] const std::byte* at(Index element) const {
    return reinterpret_cast<const std::byte*>(memory.get()) + (element * (is_narrow() ? 2 : float_bytes));
  }
};

/// Whether so many weights are worth packing in that 16-bit type, and this processor can read them.
bool suits_narrow_panels(const Routines& simd, DataType type, Index count);

/// Packs a constant of float32 as it is.
Packed pack_right(const Resources& resources, ir::Expr constant, const RightOperand& right);
/// Packs it in 16 bits if that changes no number. A constant of a 16-bit type must suit narrow panels.
Panels pack_narrowest(const Resources& resources, ir::Expr constant, const RightOperand& right);

/// Reads a column of one matrix, in the type of its constant.
void read_column(const Routines& simd, const Panels& panels, const RightOperand& right, Index column, DataType type,
                 std::byte* to);

}  // namespace propfan::cpu
