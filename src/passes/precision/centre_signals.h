// Takes the level out of raw data before it is rounded, where the model takes it out later.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// InstanceNorm(Conv(x) + bias) is InstanceNorm(Conv(x - c)), for any c by channel. With the mean for c, 16 bits are
/// enough for a signal such as 1013 ± 3, and the Conv need not be wide.
ir::GraphPtr centre_signals(const ir::Graph& graph, bool only_few_channels);

}  // namespace propfan::passes
