// InstanceNorm and GroupNorm in the layout that their operand has, for a device with a kernel for that.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// Whether it is a Norm with the attribute "groups", which only a device's program has. Its one operand is [images,
/// rows, channels], and each image has a mean and a variance for each group of adjacent channels, over all rows.
inline bool is_norm_over_space(const ir::Node& node) {
  return node.op == ir::Op::Norm && node.attributes.has("groups");
}

/// Makes such a Norm of each whose rows are long or lie scattered in a transposed tensor, and sinks that Transpose
/// through it. `decompose_composites` leaves them, and `fuse_regions` puts each into a region of the form "norm", in
/// which only Maps and Reshapes lie between it and the result.
ir::GraphPtr keep_norms_in_place(const ir::Graph& graph);

}  // namespace propfan::passes
