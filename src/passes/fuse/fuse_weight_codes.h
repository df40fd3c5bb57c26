// Lets a device multiply by quantised weights as they are stored.
#pragma once

#include <functional>

#include "ir/product.h"
#include "ir/quantised_rows.h"

namespace propfan::passes {

using WeightCodesPredicate = std::function<bool(const ir::Node& product, const ir::QuantisedRows& rows)>;

/// Turns each MatMul(a, Transpose(Dequantise(constant))) that `accepts` into the MatMul with quantised weights of
/// ir/ops.h. Casts between the two are dropped. `accepts` sees the product as it was. This comes before
/// `decompose_composites`, which widens the weights that are left, and before `fuse_epilogues`.
ir::GraphPtr fuse_weight_codes(const ir::Graph& graph, const WeightCodesPredicate& accepts);

/// Whether it is such a MatMul, bare or in a Product.
inline bool has_weight_codes(const ir::Node& node) {
  return ir::is_matmul(node) && ir::has_quantised_rows(node.attributes);
}

}  // namespace propfan::passes
