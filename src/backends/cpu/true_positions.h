// NonZero and Compress count a boolean vector's true elements, and then list their places with a prefix sum and a
// Scatter. That suits a GPU; here each of the two is one sweep over the bytes.
#pragma once

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

/// Makes each a Fused node whose one input is the vector.
ir::GraphPtr fuse_true_positions(const ir::Graph& graph);
bool sweeps_booleans(const ir::Node& node);
KernelPtr make_boolean_sweep(const ir::Node& node);

}  // namespace propfan::cpu
