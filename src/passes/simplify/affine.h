// Integer tensors whose elements are a linear function of their position.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace propfan::passes {

/// The element at (i, j, …) is offset + i * steps[0] + j * steps[1] + …. An axis of size 1 has the step 0.
struct Affine {
  Dims steps;
  Dim offset;

  [[nodiscard]] bool is_uniform() const;
  /// Whether every element of a tensor of that shape is known to be at least `bound`.
  [[nodiscard]] bool is_at_least(const Dims& shape, const Dim& bound) const;
  [[nodiscard]] bool is_below(const Dims& shape, const Dim& bound) const;
};

std::optional<Affine> affine_of(ir::Expr x);

/// For `less` or `less_equal` of affine operands: a function that is at least 0 exactly where the comparison is true.
std::optional<Affine> margin_of(ir::Expr comparison);

}  // namespace propfan::passes
