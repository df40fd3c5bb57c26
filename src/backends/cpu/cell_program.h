// The element-wise work of a Recurrence, as small programs that run on a stretch of one row.
#pragma once

#include "backends/cpu/strided.h"
#include "ir/recurrence.h"

namespace propfan::cpu {

/// Where a program finds its stretch.
struct Cells {
  std::span<void* const> inputs;  // the chain's
  std::span<const Axes> axes;     // of those
  std::span<void* const> states;  // dense
  const float* sums;              // of the row: each gate of each product in turn, padded to whole vectors
  Index step;
  Index row;
  Index first;
  Index count;
};

class CellProgram {
 public:
  /// Computes these float32 values of the Recurrence's graph.
  CellProgram(const Routines& simd, const ir::Recurrence& recurrence, const ir::Exprs& results);

  /// A multiple of a cache line.
  [[nodiscard]] Index scratch_floats() const { return places_floats_ + std::ssize(instructions_) * stride_; }
  /// The results may go where the states are.
  void run(const Cells& cells, std::span<float* const> results, float* scratch) const;

 private:
  struct Instruction {
    enum class Kind : std::uint8_t { number, state, stream, gate, map, convert };
    Kind kind;
    std::array<std::size_t, 3> operands = {};  // earlier instructions; else the number of an input or a gate
    MapFunction function = nullptr;
    DataType from = DataType::undefined;
    DataType to = DataType::undefined;
    std::vector<float> numbers = {};  // room for a row of any type
  };

  std::size_t add(Instruction instruction);
  std::size_t translate(const Routines& simd, const ir::Recurrence& recurrence, ir::Expr x,
                        std::vector<std::optional<std::size_t>>& done);
  const void* execute(const Instruction& instruction, const Cells& cells, const void* const* places, void* own) const;

  Index hidden_;
  Index stride_;
  Index padded_;
  Index places_floats_ = 0;
  std::vector<Instruction> instructions_;
  std::vector<std::size_t> results_;
};

}  // namespace propfan::cpu
