// Identities that look further than those of ir/build.h. Each takes a value and builds a simpler equal one in the same
// graph, or returns null.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// Powers, clips, outer products and arithmetic on single numbers.
ir::Expr simplify_arithmetic(ir::Expr x);
/// Chains of Reshapes and Transposes, and Slices of a Concat.
ir::Expr simplify_layout(ir::Expr x);
/// Gathers and comparisons of indices that merely count, which is how exporters write much of a mask's code.
ir::Expr simplify_indexing(ir::Expr x);
ir::Expr simplify_scatter(ir::Expr x);

/// Applies all of them for as long as one fits. Never null.
ir::Expr simplified(ir::Expr x);

}  // namespace propfan::passes
