// Finds the carried values that only get new rows, and the attention that reads them.
#pragma once

#include <map>

#include "passes/state/remove_windows.h"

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
  std::size_t growth = 0;
  bool causal = false;
  ir::Expr mask = {};   // if it is needed
  ir::Expr sinks = {};  // [1, H or 1, 1, 1]
};

struct FoundCaches {
  std::vector<Growth> growths;
  std::map<const ir::Node*, CacheUse> uses;
};

/// Throws ErrorCode::unsupported if there is none, or if they cannot grow in one program.
FoundCaches find_caches(const ir::Graph& graph, const StepRequest& request, const Windows& windows);

}  // namespace propfan::passes
