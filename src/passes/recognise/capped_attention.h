// Attention with soft-capped scores, for a device whose kernels have that.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// As `recognise_attention`, with a tanh before the mask. The node's attribute "cap" makes each scaled score
/// cap * tanh(score / cap).
ir::GraphPtr recognise_capped_attention(const ir::Graph& graph);

}  // namespace propfan::passes
