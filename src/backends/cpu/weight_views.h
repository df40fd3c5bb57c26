// Weights that a product packs straight from a constant, where folding would first make a transposed or a wider copy.
#pragma once

#include "backends/cpu/simd/routines.h"
#include "ir/graph.h"

namespace propfan::cpu {

/// Makes a View of each table's tied Transpose, and of each MatMul's large weights of a 16-bit type. It comes before
/// `widen_halves`, which gives such Views the type float32, and before any folding.
ir::GraphPtr view_weights(const ir::Graph& graph, const Routines& simd);

inline bool is_weight_view(ir::Expr x) { return x.is(ir::Op::View) && x->attributes.has("weights"); }
inline bool is_tied_view(ir::Expr x) { return is_weight_view(x) && x->attributes.has("tied"); }

/// The Constant that `x` is, or that it is such a View of; else null.
inline ir::Expr stored_weights(ir::Expr x) {
  if (is_weight_view(x)) return x->input(0);
  return x.is(ir::Op::Constant) ? x : ir::Expr{};
}

}  // namespace propfan::cpu
