// Products of 8-bit integers on the float32 kernels.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// Whether it is a float32 MatMul or Conv of integers that TF32 holds, whose sums stay below 2^24. A device may add the
/// products in any order, also on tensor cores, but must apply no transform such as Winograd's.
inline bool has_plain_sums(const ir::Node& node) { return node.attributes.has("plain_sums"); }

/// Computes 8-bit convolutions as such Convs. It is for a device's own passes, since the others do not keep the mark.
ir::GraphPtr float_integer_convolutions(const ir::Graph& graph);

}  // namespace propfan::passes
