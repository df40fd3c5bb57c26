// Questions about the weights that a Dequantise gives.
#pragma once

#include "ir/graph.h"
#include "ir/quantised_rows.h"

namespace propfan::passes {

/// If `weights` is the transpose of a constant matrix's Dequantise, perhaps cast to float32 or a half: that Dequantise.
/// Else null.
ir::Expr match_quantised_weights(ir::Expr weights);

/// A Dequantise's attributes, as a MatMul that reads its operand takes them.
ir::Attributes product_attributes(const ir::Node& dequantise);

// These two are of a Dequantise, and look at the whole table that it takes its rows from.

/// No finite weight is larger in magnitude. Infinite if the table is no constant.
double bound_of_weights(const ir::Node& dequantise);
/// The weights of a few rows, or a null tensor if the table is no constant.
Tensor sample_of_weights(const ir::Node& dequantise);

}  // namespace propfan::passes
