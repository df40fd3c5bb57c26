// The second half of `float_integer_products`, for a device that can promise more about its Conv.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// Computes the 8-bit convolutions that are left, with groups or many taps, as float32 Convs with the attribute
/// "plain_sums". The device must add up their products as they are, with no transform.
ir::GraphPtr float_integer_convolutions(const ir::Graph& graph);

}  // namespace propfan::passes
