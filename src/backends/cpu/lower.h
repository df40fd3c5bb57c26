// The CPU's own passes, and which nodes its kernels take.
#pragma once

#include "backends/cpu/simd/routines.h"
#include "ir/graph.h"

namespace propfan::cpu {

ir::GraphPtr lower(const Routines& simd, const ir::Graph& graph);

/// Makes arithmetic on float16 and bfloat16 work on float32. Explicit casts still round, and outputs keep their types.
ir::GraphPtr widen_halves(const ir::Graph& graph);

/// Turns each strided ConvTranspose into a Conv with more output channels, and a rearrangement.
ir::GraphPtr split_phases(const ir::Graph& graph);

/// Makes a Fused node of the form "bytes" of each MatMul and Conv whose operands are 8-bit values, dequantised or not.
/// Its inputs are a uint8 tensor whose last size is a multiple of 4, and its zero point. Its attributes are `weights`
/// (int16 [columns, kernel…, channels]), `scales` and `biases` by column, and the `shift`, `low` and `high` of a
/// Requantisation; the result's type says which of them apply.
ir::GraphPtr find_byte_products(const ir::Graph& graph);

/// Whether it is a MatMul, Conv, Attention, Norm, Softmax, Reduce or Window that has a kernel.
bool has_float_kernel(const ir::Node& node);

}  // namespace propfan::cpu
