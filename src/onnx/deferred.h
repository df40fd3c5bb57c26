// Nodes that cannot be lowered until the model runs.
#pragma once

#include "onnx/lowering.h"

namespace propfan::onnx {

/// Adds a Deferred node that holds the call as an ONNX fragment, and returns its results.
Exprs defer(const Call& call, const Defer& reason);

/// Values of these types with no way to compute them, for a graph that is only being checked.
Exprs stand_in(ir::Graph& graph, std::vector<ir::Type> types);

}  // namespace propfan::onnx
