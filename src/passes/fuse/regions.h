// Decides which values of a graph are stored, and which are computed inside the regions that read them.
#pragma once

#include "passes/passes.h"

namespace propfan::passes {

/// A region has no more inputs than this, which keeps a kernel's arguments and address arithmetic small.
constexpr std::size_t most_region_inputs = 24;

struct Placement {
  bool root = false;     // stored, by a region of its own
  bool inlined = false;  // computed again in each region that reads it; a Broadcast or an Iota can be both
};

/// By node id. No node that `rules` lets fuse may have more than `most_region_inputs` inputs.
std::vector<Placement> place_nodes(const ir::Graph& graph, const FusionRules& rules);

/// Whether a region holds the value itself rather than taking it as an input.
bool is_literal(ir::Expr x);

/// Whether a Reduce's axes are the last ones.
bool reduces_rows(const ir::Node& node);

/// Whether two Reduces are over the same last axes of one shape.
bool same_rows(const ir::Node& a, const ir::Node& b);

/// Whether it is a Transpose that puts another axis last.
bool moves_last_axis(const ir::Node& node);

}  // namespace propfan::passes
