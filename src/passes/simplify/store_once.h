// Keeps a build from holding any weight twice, for a moment or for good.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// Folds each Concat that makes the rows of a Dequantise from constants. If this is the last owner of the graph, it
/// frees each part as soon as that is copied, where constant folding would hold all parts to the end.
ir::GraphPtr join_rows(ir::GraphPtr graph);

/// Gives equal constants one memory, in subgraphs too. The weights of a MatMul that are the transpose of a table which
/// a Gather reads, as tied embeddings are, become a Transpose of that table.
ir::GraphPtr share_weights(const ir::Graph& graph);

/// Whether it is such a Transpose. `optimise` leaves those to the device.
bool is_tied_transpose(const ir::Node& node, const ir::Uses& uses);
/// As `fold_for_storage`, but it leaves them too.
ir::GraphPtr fold_all_but_ties(const ir::Graph& graph);
/// Makes each of them a constant again.
ir::GraphPtr untie_weights(const ir::Graph& graph);

/// By node: whether `fold_constants` would put a new constant in its place. This computes none.
std::vector<bool> find_folded(const ir::Graph& graph);

}  // namespace propfan::passes
