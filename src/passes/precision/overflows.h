// Widens what has overflowed float16 in a run. These work on a portable graph, so a loaded engine needs no model.
#pragma once

#include "ir/site.h"

namespace propfan::passes {

/// The ONNX nodes that work in float16 by the model's own word. They overflow as it says, and are never widened.
std::set<std::string> find_model_halves(const ir::Graph& imported);

/// Makes the values at `sites` float32, with all that reads them up to the next product or norm. Null if no type
/// changes.
ir::GraphPtr widen_overflows(const ir::Graph& graph, const ir::Sites& sites, const std::set<std::string>& model_halves);

/// The same computation with no overflow, which observes the greatest magnitude of each value that could have one.
ir::GraphPtr measure_ranges(const ir::Graph& graph, const std::set<std::string>& model_halves);

}  // namespace propfan::passes
