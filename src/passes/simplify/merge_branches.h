// Structural re-parameterisation, for models such as RepVGG and MobileOne that were exported as they were trained.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// Where a sum has Convs of one value whose windows lie within the largest of them, or that value scaled by channel,
/// makes one Conv of them with the sum of their weights.
ir::GraphPtr merge_branches(const ir::Graph& graph);

}  // namespace propfan::passes
