// The passes that shape a graph for the GPU.
#pragma once

#include "ir/graph.h"

namespace propfan::cuda {

ir::GraphPtr lower(const ir::Graph& graph);

/// Tensor cores want channels in multiples of eight, and images have three. A strided 16-bit Conv on so few becomes a
/// plain one on blocks of pixels, each block's pixels side by side as channels.
ir::GraphPtr block_narrow_convs(const ir::Graph& graph);

}  // namespace propfan::cuda
