// A Gather from a flat table at positions that are an index along one axis plus the result's own place along the
// others, as GatherElements has them. The positions are never stored.
#pragma once

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

/// Makes each a Fused node with the inputs (table, indices), where the indices may be broadcast.
ir::GraphPtr fuse_element_gathers(const ir::Graph& graph);
bool is_element_gather(const ir::Node& node);
KernelPtr make_element_gather(const Resources& resources, const ir::Node& node);

}  // namespace propfan::cpu
