// Subtractions whose operands the graph shows to be close.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// Whether both are sums with one term of data in common, as a box's two edges or a state before and after its steps.
bool share_a_term(ir::Expr a, ir::Expr b);

/// Whether they are one tensor at neighbouring positions.
bool are_neighbours(ir::Expr a, ir::Expr b);

/// For f(x + c) and f(x + d), with constants c and d that may be left out: the nodes after x on both sides. Else none.
std::vector<const ir::Node*> find_finite_difference(ir::Expr a, ir::Expr b);

}  // namespace propfan::passes
