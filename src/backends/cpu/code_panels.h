// Quantised weights in the order in which the CPU's kernels read them.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/weight_codes.h"
#include "backends/cpu/weights.h"
#include "ir/quantised_rows.h"

namespace propfan::cpu {

/// Whether each block starts a 32-bit word.
bool fits_code_panels(const ir::QuantisedRows& rows);

/// A constant matrix of quantised rows, as CodePanels that follow each other. Copies share their memory.
class CodePanels {
 public:
  CodePanels(const Resources& resources, ir::Expr constant, const ir::QuantisedRows& rows);

  [[nodiscard]] const WeightCodeRoutines& routines() const { return routines_; }
  [[nodiscard]] Index count() const { return divide_up(columns_, routines_.panel_width); }
  [[nodiscard]] CodePanel operator[](Index panel) const;

  /// Writes one row of the constant that they were packed from.
  void restore_row(Index row, std::byte* to) const { restore_row(packed_.get(), row, to); }

 private:
  void pack_row(const std::byte* from, Index row, float* packed) const;
  void restore_row(const float* packed, Index row, std::byte* to) const;
  /// Where the first word of that row of the constant lies.
  [[nodiscard]] Index start_of(Index row) const;

  WeightCodeRoutines routines_;
  ir::QuantisedRows rows_;
  Index columns_;
  CodePanel form_;
  Index panel_floats_;
  Packed packed_;
};

}  // namespace propfan::cpu
