// The sizes of a decoder's likely step, so that its program can be ready before the first run.
#pragma once

#include "passes/state/step_graph.h"

namespace propfan::passes {

/// One new token, with the `typical` batch size: the values of the graph's symbols, and then of the controls.
std::vector<std::int64_t> guess_step(const ir::Graph& graph, std::span<const Control> controls, SymbolValues typical);

}  // namespace propfan::passes
