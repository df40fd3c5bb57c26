// Makes one kernel of a product and the element-wise work after it, of an Attention and that which makes its mask, and
// of a CachedAttention and that which makes its new rows, such as a rotary embedding.
//
// The first becomes the rest of a Product's epilogue. The others become a Fused node of the form "attention" with that
// core in its body. Its first inputs, at least five, are the core's own, null where the core has none or the body
// computes it; the region's others follow.
#pragma once

#include "passes/passes.h"

namespace propfan::passes {

/// For a graph whose regions are fused. `accepts` is asked about each possible core. A product's width must be a
/// multiple of `width_multiple`.
ir::GraphPtr absorb_regions(const ir::Graph& graph, const NodePredicate& accepts, std::int64_t width_multiple);

/// By node id: whether a mask that attention may compute repeats the value. Such a one is small, and had better be
/// stored, so that the kernel only has to load it.
std::vector<bool> find_mask_tables(const ir::Graph& graph);

/// Makes one MatMul of two that read the same value and meet in a Map, as a gate's do. Their results are its halves.
ir::GraphPtr pair_products(const ir::Graph& graph, const NodePredicate& accepts);

/// The Slices that take the first or the second half of each row of `x`, directly or after Reshapes.
std::vector<const ir::Node*> halves_of(ir::Expr x);

/// Whether a Product's epilogue makes each result of two columns, one from each half.
bool is_gate(const ir::Node& region);

/// Whether it is an element-wise region that a hand-written kernel has room to compute.
bool is_small_region(const ir::Node& node);

/// The node that makes `x`, through Reshapes, if each of those values has one reader; else null.
const ir::Node* private_source(ir::Expr x, const ir::Uses& uses);

}  // namespace propfan::passes
