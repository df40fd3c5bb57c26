// Makes one kernel of a product of a few rows and the norm before it, since a launch would cost as much as either.
//
// The Norm becomes the prologue of a Product, whose first input is then the Norm's operand.
#pragma once

#include "ir/graph.h"

namespace propfan::cuda {

/// Marks each Norm that only such products read, and gives it the casts and the gain around it.
ir::GraphPtr mark_norm_prologues(const ir::Graph& graph);
inline bool is_norm_prologue(const ir::Node& node) { return node.op == ir::Op::Norm && node.attributes.has("type"); }

/// Puts those into their readers, after `absorb_regions`.
ir::GraphPtr absorb_norms(const ir::Graph& graph);

}  // namespace propfan::cuda
