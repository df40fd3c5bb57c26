// Nodes that cannot be lowered until the model runs.
#pragma once

#include "onnx/lowering.h"

namespace propfan::onnx {

/// Adds a Deferred node that holds the call as an ONNX fragment, and returns its results.
Exprs defer(const Call& call, const Defer& reason);

/// Adds one Deferred node for `nodes` of `scope`, the first of which lacks a type, and returns the named `outputs`.
Exprs defer_together(Scope& scope, const std::vector<const NodeDef*>& nodes, const std::vector<std::string>& outputs,
                     std::vector<ir::Type> types);

/// Values of these types with no way to compute them, for a graph that is only being checked.
Exprs stand_in(ir::Graph& graph, std::vector<ir::Type> types);
/// The same for a value of another graph. A constant is copied, and null stays null.
Expr stand_in_for(Expr value, ir::Graph& graph);

}  // namespace propfan::onnx
