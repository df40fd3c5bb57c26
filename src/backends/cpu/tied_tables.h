// Tied embeddings: a table that is also a product's weights is read from the product's packed copy, which then is the
// only one.
#pragma once

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

/// Marks each Gather of rows of a table that a product packs.
ir::GraphPtr mark_tied_gathers(const ir::Graph& graph);
inline bool is_tied_gather(const ir::Node& node) { return node.op == ir::Op::Gather && node.attributes.has("tied"); }

KernelPtr make_tied_gather(const Resources& resources, const ir::Node& node);

}  // namespace propfan::cpu
