// What a graph from an engine file must satisfy, beyond the shape rules, before anything is compiled from it.
#pragma once

#include "ir/graph.h"

namespace propfan::formats {

/// Throws ErrorCode::invalid_engine. It does not enter subgraphs.
void check_stored_graph(const ir::Graph& graph);

}  // namespace propfan::formats
