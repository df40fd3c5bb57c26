// Shows values to the host while a graph runs, wherever they are: in a branch, a loop or a fragment.
#pragma once

#include "ir/site.h"

namespace propfan::passes {

/// `x`, through a Host node that hands `shown` to the lane's observer. No engine file holds such a node. `channels` is
/// the size of the last axis if the observer should tell them apart.
ir::Expr observe(ir::Expr x, ir::Expr shown, const ir::Site& site, std::int64_t channels = 0);

bool is_observation(const ir::Node& node);
ir::Site observed_site(const ir::Node& node);
std::size_t observed_channels(const ir::Node& node);

/// Observes each floating-point tensor that has a name in the model.
ir::GraphPtr observe_tensors(const ir::Graph& graph);

}  // namespace propfan::passes
