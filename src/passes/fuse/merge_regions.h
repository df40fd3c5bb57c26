// For a device whose regions may have several results.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// Makes one Fused node, whose results have one shape, of those that visit the same elements: a region and one that
/// reads its result in place or, for a row region, within each row, or two element-wise ones with a common operand.
ir::GraphPtr merge_regions(const ir::Graph& graph);

}  // namespace propfan::passes
