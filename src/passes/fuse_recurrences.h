// Turns the Loop of a recurrent layer into one node.
#pragma once

#include "passes/passes.h"

namespace propfan::passes {

/// Replaces each counted Loop whose carried values go only through Maps and products with fixed weights by Recurrence
/// nodes, if the back end `accepts` all of them. The rest of its body is computed beforehand, for all steps at once.
/// With `widen`, the nodes have float32 for every 16-bit input and result.
ir::GraphPtr fuse_recurrences(const ir::Graph& graph, const NodePredicate& accepts, bool widen);

}  // namespace propfan::passes
