// One element of an integer tensor, or of a mask, as a formula of its position. The prover for sizes then applies.
#pragma once

#include <functional>
#include <optional>

#include "ir/graph.h"

namespace propfan::passes {

class ElementFormulas {
 public:
  /// What is assumed of an input's element at an offset in memory.
  using Element = std::function<std::optional<Dim>(int input, const Dim& offset)>;

  /// `row_sum(input)` stands for the sum of row `sequence` of an input with `batch` rows, which may have one element,
  /// or for the only element of an input that all sequences share.
  ElementFormulas(Dim batch, Dim sequence, std::function<Dim(int input)> row_sum, Element element = {})
      : batch_(std::move(batch)),
        sequence_(std::move(sequence)),
        row_sum_(std::move(row_sum)),
        element_(std::move(element)) {}

  /// As if no integer wrapped.
  std::optional<Dim> integer(ir::Expr x, const Dims& position);
  /// Of a mask, if that element is known to be 0 or a number that hides a key.
  std::optional<double> mask(ir::Expr x, const Dims& position);

 private:
  std::optional<Dim> of_map(ir::Expr x, const Dims& position);
  [[nodiscard]] std::optional<Dim> of_input(ir::Expr x, const Dim& offset) const;

  Dim batch_;
  Dim sequence_;
  std::function<Dim(int)> row_sum_;
  Element element_;
  int visits_ = 4096;
};

/// What the Scalar `check_index` makes of an index that is in range.
Dim wrapped_index(const Dim& index, const Dim& size);

/// In a dense tensor.
Dim offset_of(const Dims& position, const Dims& shape);

/// The input whose rows `x` holds the sums of, one for each of `batch` sequences.
std::optional<int> summed_input(ir::Expr x, const Dim& batch);

}  // namespace propfan::passes
