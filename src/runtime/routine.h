// A portable graph on a device: a program for the likely sizes, and one for all others.
#pragma once

#include "runtime/program.h"

namespace propfan::runtime {

/// Thread-safe. Symbols are bound by the portable graph's inputs, whichever program runs.
class Routine {
 public:
  Routine(ir::GraphPtr portable, Typical typical, Target& target);

  [[nodiscard]] const ir::Graph& portable() const { return *portable_; }
  /// The program that runs at the typical sizes.
  [[nodiscard]] const Program& first_program() const { return *first_; }
  /// The program for these input sizes. Throws ErrorCode::invalid_input if the model cannot take them.
  [[nodiscard]] const Program& program_for(SymbolValues symbols) const;

 private:
  [[nodiscard]] std::unique_ptr<Program> compile(const ir::Graph& graph, Typical typical) const;

  ir::GraphPtr portable_;
  Target& target_;
  Requirements requirements_;
  Typical typical_;
  Dims guards_;  // `first_` is right when none is 0
  std::unique_ptr<Program> first_;

  mutable std::mutex mutex_;
  mutable std::unique_ptr<Program> general_;
};

/// Throws ErrorCode::invalid_input for the first that does not hold.
void check(const Requirements& requirements, SymbolValues symbols);

}  // namespace propfan::runtime
