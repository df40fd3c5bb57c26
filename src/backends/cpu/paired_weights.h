// A MatMul on two constant matrices side by side. Each is packed by itself, so that no joined copy is ever made, and
// the plain ones can go.
#pragma once

#include "ir/product.h"

namespace propfan::cpu {

/// The first half of the weights is input 1.
constexpr std::size_t second_half_input = ir::ProductInput::extras;

/// Moves the Concat that `pair_products` has made into a Product, which has no rest yet.
ir::GraphPtr absorb_paired_weights(const ir::Graph& graph);

bool has_paired_weights(const ir::Node& node);

}  // namespace propfan::cpu
