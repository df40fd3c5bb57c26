// Moves quantisation into the attention or the norm before it, where it would otherwise be a kernel of its own.
#pragma once

#include "passes/passes.h"

namespace propfan::passes {

/// Gives an Attention that `accepts`, and whose result is only quantised, the attributes {type, output_scale}: it
/// stores the saturated codes of its result over that scale. Call it before `decompose_composites`.
ir::GraphPtr encode_in_attention(const ir::Graph& graph, const NodePredicate& accepts);

/// Makes the codes of a row region's result a second result of that region. Call it after `fuse_regions`.
ir::GraphPtr encode_in_rows(const ir::Graph& graph);

}  // namespace propfan::passes
