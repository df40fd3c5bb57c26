// The graphs that move caches into their buffers and out again.
#pragma once

#include "passes/state/step_graph.h"

namespace propfan::passes {

/// Inputs: each cache as the model has it, and an empty uint8 [0, capacity]. Outputs: the buffers, with zeros after the
/// caches' rows.
ir::GraphPtr make_cache_entry(const ir::Graph& portable, const StepGraph& step);

/// Inputs: the buffers, for each growth an empty uint8 [0, rows] and lengths [B, 1 or 2], and for the form `overwrite`
/// each cache as it entered. Outputs: each cache as the model has it. Beyond a sequence's length it has zeros, or what
/// it entered with.
ir::GraphPtr make_cache_exit(const ir::Graph& portable, const StepGraph& step);

/// From the model's tensors to `step.narrowed`.
ir::GraphPtr make_narrowing(const ir::Graph& portable, const StepGraph& step);

}  // namespace propfan::passes
