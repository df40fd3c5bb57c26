// For a pass that lets Transposes through further nodes.
#pragma once

#include "ir/rewrite.h"

namespace propfan::passes {

/// As `sink_transposes`, but asks `rule` first about each node. It may return a Transpose, which then sinks on.
ir::GraphPtr sink_transposes_with(const ir::Graph& graph,
                                  const std::function<ir::Expr(ir::Rewriter&, const ir::Node&)>& rule);

}  // namespace propfan::passes
