// The rewrite that gives a back end products on 8-bit operands.
#pragma once

#include "passes/passes.h"

namespace propfan::passes {

/// Turns each product of dequantised values into an 8-bit Product, with the bias, residual,
/// activation and quantisation that follow it. List it early: folding constants widens the weights.
///
/// `accepts` sees the finished node. If it refuses one that rounds twice, it is asked about the one up to the first
/// rounding, and then about the product with its bias alone; if it refuses that too, the same values are computed in
/// floating point. It is also asked about a max Window on codes, which otherwise pools them as float32.
///
/// The weights are a Constant, of rank 2 for a MatMul. The bias is always there. Zero points end up in the bias, and in
/// a Pad before a Conv.
///
/// The nodes of passes/quantise/integer_products.h are computed in float32, unless the device `has_integer_products`.
ir::GraphPtr fuse_quantised(const ir::Graph& graph, const NodePredicate& accepts, bool has_integer_products = false);

}  // namespace propfan::passes
