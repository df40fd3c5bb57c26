// Narrows a graph down to the steps of a decoder that are like a given one.
#pragma once

#include "passes/state/remove_windows.h"

namespace propfan::passes {

/// Replaces each If that sizes or controls decide by the branch that it takes at the request's sizes, and drops the
/// reads of controls. Adds the guards of that.
ir::GraphPtr take_branches(const StepRequest& request, Dims& guards);

struct Settled {
  ir::GraphPtr graph;
  std::vector<int> varying;  // the symbols that change from step to step
};

/// Gives all caches one batch size, and those of a kind one length. Expresses the other inputs' total length by that,
/// and decides what the formulas of those lengths leave open. Adds the guards of that.
Settled settle_sizes(const Uncut& uncut, const StepRequest& request, Dims& guards);

bool has_symbol(const Dim& dim, std::span<const int> symbols);
/// `dim` with `to` in place of the symbol `from`.
Dim substitute(const Dim& dim, const Dim& from, const Dim& to);

}  // namespace propfan::passes
