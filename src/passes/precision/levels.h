// Which values carry a large constant that a reader takes away again.
#pragma once

#include <span>

#include "passes/precision/magnitudes.h"

namespace propfan::passes {

/// By node id: whether a bias or a table makes the value so large that its 16-bit rounding would show after a softmax,
/// an exponential, a norm or a difference. Unlike the guesses in `magnitudes`, these sizes come from constants alone.
std::vector<bool> find_high_levels(const ir::Graph& graph, std::span<const Magnitude> magnitudes);

}  // namespace propfan::passes
