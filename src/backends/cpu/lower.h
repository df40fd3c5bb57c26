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

/// Whether it is a MatMul, Conv, Attention, Norm, Softmax, Reduce or Window that has a kernel.
bool has_float_kernel(const ir::Node& node);

}  // namespace propfan::cpu
