// Attention with soft-capped scores, for a device whose kernels have that.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// As `recognise_attention`, with a tanh before the mask. The node's attribute "cap" makes each scaled score
/// cap * tanh(score / cap).
ir::GraphPtr recognise_capped_attention(const ir::Graph& graph);

/// As that, also where the softmax has one more score than there are keys. This sink becomes a last key of zeros, with
/// its score in the mask, which is quick only where a CachedAttention takes it out again.
ir::GraphPtr recognise_attention_with_sinks(const ir::Graph& graph);

}  // namespace propfan::passes
