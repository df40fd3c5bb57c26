// With ports in float32 and attention in half precision, a model rounds a cache after it has repeated and scaled it.
#pragma once

#include "passes/passes.h"

namespace propfan::passes {

/// Moves each such rounding back to the cache, so that attention is seen to read the cache itself. It passes a scale
/// only if an overflow would be noticed, which `is_guarded` says, and keeps its Site.
ir::GraphPtr narrow_caches(const ir::Graph& graph, const NodePredicate& is_guarded);

}  // namespace propfan::passes
