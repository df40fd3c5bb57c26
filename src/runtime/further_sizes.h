// The sizes between the ends of a range that are worth tuning for, beside the typical ones.
#pragma once

#include "runtime/routine.h"

namespace propfan::runtime {

/// Valid values for the graph's symbols, at which the inputs grow or shrink threefold from one to the next. The first
/// axis changes before the others, since that is how a server's requests mostly differ. Up to four lie between
/// each two of those, with smaller other axes where the first has no such values.
std::vector<FurtherSize> further_sizes(const ir::Graph& graph, const TunedSizes& sizes);

}  // namespace propfan::runtime
