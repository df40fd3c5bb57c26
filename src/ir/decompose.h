// Composites in terms of primitives.
#pragma once

#include "ir/graph.h"

namespace propfan::ir {

/// Builds what the composite `node` computes, on `inputs` and in their graph. The result holds no composite. Narrow
/// floats are widened to float32 for statistics, and rounded once at the end.
Expr decompose(const Node& node, const Exprs& inputs);

}  // namespace propfan::ir
