// Programs that come from one graph fold the same constants, each into a tensor of its own.
#pragma once

#include "runtime/program.h"

namespace propfan::runtime {

/// Gives each large constant of a lowered graph the memory of an equal one in `earlier`, so that a device keeps and
/// packs it once. The weights must not be lent.
void share_constants(ir::Graph& graph, const Program& earlier);

}  // namespace propfan::runtime
