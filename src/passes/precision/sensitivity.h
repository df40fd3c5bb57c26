// Which values must stay float32 because of what reads them.
#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace propfan::passes {

/// The nodes, of subgraphs too, whose results a reader needs with more digits than float16 has, or smaller than it
/// holds. A fragment's outputs have readers that cannot be seen.
std::unordered_set<const ir::Node*> find_sensitive_nodes(const ir::Graph& graph, bool is_fragment);

}  // namespace propfan::passes
