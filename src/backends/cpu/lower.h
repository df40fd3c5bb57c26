// The CPU's own passes, and which nodes its kernels take.
#pragma once

#include "backends/cpu/simd/routines.h"
#include "runtime/backend.h"

namespace propfan::cpu {

ir::GraphPtr lower(const Routines& simd, const ir::Graph& graph, const runtime::BackendOptions& options);

/// Makes arithmetic on float16 and bfloat16 work on float32. Casts still round, except those that the options guard
/// against overflow, and outputs keep their types.
ir::GraphPtr widen_halves(const ir::Graph& graph, const runtime::BackendOptions& options);

/// Turns each strided ConvTranspose into a Conv with more output channels, and a rearrangement.
ir::GraphPtr split_phases(const ir::Graph& graph);

/// Moves strided Slices before the element-wise work that only they read.
ir::GraphPtr thin_maps(const ir::Graph& graph);

/// Whether it is a MatMul, Conv, Attention, Norm, Softmax, Reduce or Window that has a kernel.
bool has_float_kernel(const ir::Node& node);

}  // namespace propfan::cpu
