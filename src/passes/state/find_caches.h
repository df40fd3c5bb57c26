// Finds the carried values that only get new rows, and the attention that reads them.
#pragma once

#include <map>

#include "passes/state/step_graph.h"

namespace propfan::passes {

/// The rows [B, S, G, D] that a step adds to a cache, as the elements of a dense value with those axes in some order.
struct NewRows {
  ir::Expr value;
  Dims shape;
  ir::Ints order;  // from the outermost in memory
};

struct CacheRead {
  Carry ports;
  NewRows rows;
};

/// An Attention node that can be a CachedAttention.
struct CacheUse {
  CacheRead keys;
  CacheRead values;
  bool causal = false;
  bool needs_mask = false;
};

struct FoundCaches {
  Growth growth;
  std::map<const ir::Node*, CacheUse> uses;
};

/// Throws ErrorCode::unsupported if there is none, or if they grow in different ways.
FoundCaches find_caches(const ir::Graph& graph, std::span<const Carry> carries);

}  // namespace propfan::passes
