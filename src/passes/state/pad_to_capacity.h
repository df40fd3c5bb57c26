// Computes a graph at sizes that stay the same from step to step, with the real sizes as data.
#pragma once

#include <map>

#include "ir/graph.h"

namespace propfan::passes {

struct Padded {
  ir::GraphPtr graph;
  std::vector<bool> is_flat;  // by old input: it is now a vector that starts with the dense tensor
  std::vector<Dims> sizes;    // the values of the inputs that follow the old ones, which are int64 vectors
  Dims guards;                // in the symbols of both graphs
};

/// `bounds` has what replaces each varying symbol in shapes. The `buffers` are inputs that come padded already, and
/// only they may be outputs whose size varies. Throws ErrorCode::unsupported for a node that cannot be padded.
Padded pad_to_capacity(const ir::Graph& graph, const std::map<int, Dim>& bounds, std::span<const int> buffers);

}  // namespace propfan::passes
