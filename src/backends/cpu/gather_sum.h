// A sum or a maximum of weighted rows of a table, as in RoiAlign, without storing the rows:
//
//   Reduce(select(used, Gather(table [N, C], rows) * weights, 0)), over the last axes before C
//
// Each of `rows`, `weights` and `used` is made of two broadcast factors, as by the two axes of an image, and only those
// are stored.
#pragma once

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

/// Makes each a Fused node with the inputs (table, rows, rows, weights, weights, used, used).
ir::GraphPtr fuse_gather_sums(const ir::Graph& graph);
bool is_gather_sum(const ir::Node& node);
KernelPtr make_gather_sum(const Resources& resources, const ir::Node& node);

/// Makes a Fused node of two Gathers along neighbouring axes, which `make_gather` takes too.
ir::GraphPtr fuse_gather_pairs(const ir::Graph& graph);
bool is_gather_pair(const ir::Node& node);

/// As `fuse_gather_sums`, for a sum that is written out, with a Gather along any one axis in each term. The Fused
/// node's inputs are the table, and then each term's indices, weights and, if it has them, booleans.
ir::GraphPtr fuse_interpolations(const ir::Graph& graph);
bool is_interpolation(const ir::Node& node);
KernelPtr make_interpolation(const Resources& resources, const ir::Node& node);

}  // namespace propfan::cpu
