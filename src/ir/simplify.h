// The local simplifications behind `emit`. Each returns null if it has nothing to offer. They are given operands and
// attributes that have passed the shape rules, and the result's type.
#pragma once

#include "ir/graph.h"

namespace propfan::ir {

struct Proposal {
  Graph& graph;
  Op op;
  const Exprs& inputs;
  const Attributes& attributes;
  const Type& type;
};

/// Tensors with more elements than this are data, not shapes.
constexpr std::int64_t most_known_values = 64;

/// A Reshape between shapes that agree in this only adds and drops axes of size 1.
Dims without_ones(Dims shape);

/// Computes a small integer tensor from operands whose values are known.
Expr fold_known_values(const Proposal& node);
Expr simplify_map(const Proposal& node);
Expr simplify_movement(const Proposal& node);

}  // namespace propfan::ir
