// Times a few layers in a row. A small kernel starts while its predecessor runs, if the multiprocessors have room for
// both, so tactics that tie on their own can differ by a tenth among their neighbours.
#pragma once

#include "backends/cuda/tactic.h"

namespace propfan::cuda {

struct ChainStep {
  const ir::Node* node;
  const Tactic* tactic;  // null to leave the layer out
};

/// The steps of one of `count` layers and of those before and after it.
std::vector<ChainStep> neighbours(std::size_t middle, std::size_t count,
                                  const std::function<ChainStep(std::size_t)>& step);

/// Microseconds for one pass through the steps, on operands of zeros. With `rotates`, each of the `passes` that are
/// timed together has its own constants; `prepare` comes before those. Empty if the steps need much memory.
std::optional<double> time_chain(Queue& queue, std::span<const ChainStep> steps, SymbolValues sizes, std::size_t passes,
                                 bool rotates, const std::function<void()>& prepare);

/// The least microseconds of `rounds` runs, each after `prepare`. `base` is the schedule's base 1.
double time_as_graph(Queue& queue, const runtime::Schedule& schedule, void* base, int rounds,
                     const std::function<void()>& prepare);

}  // namespace propfan::cuda
