// InstanceNorm and GroupNorm in the layout that their operand has: one sweep for the moments, and element-wise work.
#pragma once

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

/// Takes each norm over space apart. A Fused node gives [2, images, 1, channels]: the mean of each channel's group, and
/// the factor for the deviations from it. With one group there is one channel.
ir::GraphPtr split_moments(const ir::Graph& graph);
bool is_moments(const ir::Node& node);
KernelPtr make_moments(const Resources& resources, const ir::Node& node);

}  // namespace propfan::cpu
