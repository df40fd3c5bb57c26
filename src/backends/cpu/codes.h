// The work around the products of a quantised model: the CPU's passes that find it, and their kernels.
#pragma once

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

/// Makes one Fused node of the minimum and the maximum of a whole tensor. Its result has the two.
ir::GraphPtr fuse_ranges(const ir::Graph& graph);
bool is_range(const ir::Node& node);
KernelPtr make_range(const Resources& resources, const ir::Node& node);

/// Makes a Fused node of each chain of Maps from one tensor of bytes to another, such as an activation between a
/// dequantisation and a quantisation. Its attribute "table" has the result for each of the 256 bytes.
ir::GraphPtr make_tables(const ir::Graph& graph);
bool is_table(const ir::Node& node);
KernelPtr make_table(const Resources& resources, const ir::Node& node);

/// Whether it is a max Window on int8 or uint8, which `make_window` takes too.
bool pools_bytes(const ir::Node& node);

inline bool is_byte(DataType type) { return type == DataType::int8 || type == DataType::uint8; }

}  // namespace propfan::cpu
