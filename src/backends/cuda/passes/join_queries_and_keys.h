// Fewer launches around a CachedAttention.
#pragma once

#include "ir/graph.h"

namespace propfan::cuda {

/// Has one kernel write the queries and the new keys, where each has its own rotary embedding.
ir::GraphPtr join_queries_and_keys(const ir::Graph& graph);

}  // namespace propfan::cuda
