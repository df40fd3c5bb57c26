// Takes the causal part out of an attention mask.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace propfan::passes {

/// The highest number of that type for which `is_masking` holds.
double hiding_value(DataType type);

/// Whether adding `number` to a score of that type leaves the key no weight beside one that is not masked.
bool is_masking(double number, DataType type);

/// If adding `mask` [B, H, Sq, Sk] to scores gives the weights that causal attention gives with another mask: that
/// mask, which is null if none is needed.
std::optional<ir::Expr> without_causal_part(ir::Expr mask);

}  // namespace propfan::passes
