// Constant folding that does not hold a weight both before and after.
#pragma once

#include "ir/graph.h"
#include "runtime/weight_store.h"

namespace propfan::cpu {

/// As `fold_constants`. A result that only widens or rearranges one of the store's weights becomes a form of that
/// weight: all programs share it, and the original can go.
ir::GraphPtr fold_weights(const ir::Graph& graph, runtime::WeightStore& store);

}  // namespace propfan::cpu
