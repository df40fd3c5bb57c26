// Decides which nodes of a graph Propfan takes, and which of them form one engine.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "provider/model_writer.h"

namespace propfan::provider {

/// Groups that can each run as one step, and exchange only tensors of shared types with the rest of the graph. Logs
/// why each other node is left out. `excluded` holds names of operators.
std::vector<Nodes> partition(const Ort::ConstGraph& graph, const std::set<std::string>& excluded,
                             const Ort::Logger& logger);

}  // namespace propfan::provider
