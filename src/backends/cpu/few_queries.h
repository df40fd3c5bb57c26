// Attention for a few queries, which reads the keys and values where they lie.
#pragma once

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

/// Whether an Attention node has too few queries to repay packing its keys and values, and these have dense rows.
bool has_few_queries(const ir::Node& node, SymbolValues symbols);

/// For such a node, or a CachedAttention.
LaunchPtr plan_few_queries(const Resources& resources, const ir::Node& node, SymbolValues symbols);

/// Null unless it is in float32.
KernelPtr make_cached_attention(const Resources& resources, const ir::Node& node);

}  // namespace propfan::cpu
