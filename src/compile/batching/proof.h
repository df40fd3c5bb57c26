// Proves from a graph that the rows of a batch cannot affect each other.
#pragma once

#include <string>

#include "ir/graph.h"

namespace propfan::compile::batching {

/// For a portable graph whose inputs all have a dynamic first axis. Empty if, in any run that succeeds, each row of
/// every output is what that row of the inputs gives alone. Else it says where the proof ends.
std::string find_row_dependence(const ir::Graph& graph);

}  // namespace propfan::compile::batching
