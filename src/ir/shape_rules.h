// The result types of each instruction.
#pragma once

#include "ir/graph.h"

namespace propfan::ir {

/// Checks the operands and attributes of a node that is neither dynamic nor Fused. What cannot be decided yet becomes a
/// requirement of `graph`.
std::vector<Type> infer_types(Graph& graph, Op op, const Exprs& inputs, const Attributes& attributes);

}  // namespace propfan::ir
