// A Recurrence as a tuned MatMul for each product of each step, with one kernel between them. It suits weights that no
// team's registers hold, and batches that make each product large.
#pragma once

#include "backends/cuda/tactic.h"
#include "ir/recurrence.h"

namespace propfan::cuda {

std::unique_ptr<Tactic> make_stepwise(const Site& site);

/// Comparable with Team::estimate_cycles.
double estimate_stepwise_cycles(const Site& site, std::int64_t batch);

}  // namespace propfan::cuda
