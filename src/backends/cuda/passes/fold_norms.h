// Removes the kernel of a LayerNorm or RMSNorm between products in 16 bits.
//
//   (gain (x - mean) / deviation + shift) W  =  x W' / deviation + shift W
//
// W' is W with the gain in its rows and each column's mean taken out. So a product reads x as it is, and scales its
// sums row by row. One that takes the norm as its residual computes it in its epilogue. The product that makes x leaves
// the moments of its rows for both (kernels/row_moments.cuh).
#pragma once

#include "ir/product.h"
#include "passes/passes.h"

namespace propfan::cuda {

/// Where a Product with such a prologue has the moments. They only spare work: its graph does not read them.
constexpr std::size_t moments_input = ir::ProductInput::scale;
/// So many columns have one slot of moments.
constexpr std::int64_t moment_columns = 32;

inline bool reads_moments(const ir::Node& node) {
  return node.op == ir::Op::Product && node.input(moments_input) && ir::Product(node).norm != nullptr;
}

/// Whether a product's terms stay within float16's range for any input, since its rows are normalised.
inline bool is_bounded(const ir::Node& product) {
  return product.attributes.has("bounded") && !terms_of(product).residual;
}

/// Changes the weights, and marks the Norms for `absorb_norms`. A decoder's step has the same weights, so that it
/// shares them with the prompt's program, but its Norms are left to `mark_norm_prologues`.
ir::GraphPtr fold_norms(const ir::Graph& graph, const passes::NodePredicate& is_tiled);

}  // namespace propfan::cuda
