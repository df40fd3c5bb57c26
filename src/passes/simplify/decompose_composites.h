// For a back end that folds constants in its own way.
#pragma once

#include "passes/passes.h"

namespace propfan::passes {

/// As `decompose_composites`, but it leaves the folding to the caller.
ir::GraphPtr expand_composites(const ir::Graph& graph, const NodePredicate& keep);

}  // namespace propfan::passes
