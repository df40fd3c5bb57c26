// The least and the greatest element of a tensor in one kernel, as dynamic quantisation needs them before each product.
#pragma once

#include "ir/graph.h"

namespace propfan::cuda {

ir::GraphPtr join_extremes(const ir::Graph& graph);

}  // namespace propfan::cuda
