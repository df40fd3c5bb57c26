// Writes the element-wise work of a Recurrence for one cell: a unit of a row of a chain.
#pragma once

#include "backends/cuda/codegen/generated.h"
#include "ir/recurrence.h"

namespace propfan::cuda {

struct Cell {
  Index row;
  Index unit;
  Condition is_real = {};  // else no stream is loaded and nothing is stored
  Names inputs = {};       // the values of the graph's states and streams
};

class CellWriter {
 public:
  /// `chain` is an expression that can be computed before the kernel waits.
  CellWriter(const Site& site, IndexWriter& code, const std::string& chain);

  [[nodiscard]] const Index& chain() const { return chain_; }
  /// Whether that input of the graph is a constant in all chains, so that its pointer exists before the wait.
  [[nodiscard]] bool is_constant(std::size_t index) const;
  /// The chain's pointer for that input or output of the graph.
  std::string input(std::size_t index);
  std::string output(std::size_t index);

  /// Declares a variable for each state, with its first value.
  void load_first_states(Cell& cell);
  /// Likewise, with the values that `store_states` left.
  void load_states(Cell& cell);
  void store_states(const Cell& cell);
  void load_streams(Cell& cell, const Index& step);
  std::string load(const std::string& pointer, DataType type, const Index& offset, const Condition& guard = {});

  /// Gives the cell's element of a gate.
  using Sums = std::function<std::string(const ir::Recurrence::Gate&)>;
  /// These two remember what they compute until the current block of code closes.
  std::string left_operand(const Cell& cell, const Sums& sums, std::size_t product);
  /// Assigns the next states, and stores the items.
  void finish_step(const Cell& cell, const Sums& sums, const Index& step);

 private:
  std::string for_chain(const std::string& first, const std::string& last, bool early);
  std::string load_input(std::size_t index, const Indices& position, const Condition& guard);
  void store(std::size_t index, const Cell& cell, const Index& step, const std::string& value);
  Names compute(const Cell& cell, const Sums& sums, const ir::Exprs& values);

  ir::Recurrence recurrence_;
  IndexWriter& code_;
  ValueWriter writer_;
  Index chain_;
};

/// The kernel with the definitions that its source needs before it.
GeneratedKernel finish_cell_kernel(const IndexWriter& code, std::string name, const Dim& blocks,
                                   const std::string& definitions = "");

}  // namespace propfan::cuda
