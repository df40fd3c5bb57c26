// Caches whose output is only their last rows, as `transformers` cuts those of layers with a sliding window.
#pragma once

#include <map>

#include "passes/state/step_graph.h"

namespace propfan::passes {

/// By input: the most rows that are carried to it.
using Windows = std::map<int, std::int64_t>;

struct Uncut {
  ir::GraphPtr graph;
  Windows windows;
};

/// Gives such outputs all their rows, so that one program serves before and after a window is full. Adds the guards of
/// that.
Uncut remove_windows(const ir::Graph& graph, const StepRequest& request, Dims& guards);

}  // namespace propfan::passes
