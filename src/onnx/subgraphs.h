// Building If and Loop nodes: closing their graphs over outer values, and finding the types of their results.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace propfan::onnx {

/// Builds a branch in `graph`, from that graph's values for the captures.
using Branch = std::function<ir::Exprs(ir::Graph& graph, const ir::Exprs& captures)>;

/// `condition` is a boolean with one element. A null capture stays null.
ir::Exprs build_if(ir::Expr condition, const ir::Exprs& captures, const Branch& then_branch, const Branch& else_branch);

struct LoopStep {
  ir::Expr condition;  // whether to go on; null for always
  ir::Exprs carried;
  ir::Exprs items = {};  // each is stacked along a new first axis
};

/// May be called again, on a new graph, with more general types for what is carried.
using LoopBody = std::function<LoopStep(ir::Expr iteration, const ir::Exprs& carried, const ir::Exprs& captures)>;

/// Returns the last carried values, then the stacks. `trip_count` (int64) and `condition` have rank 0, or are null.
ir::Exprs build_loop(ir::Graph& graph, ir::Expr trip_count, ir::Expr condition, const ir::Exprs& carried,
                     const ir::Exprs& captures, const LoopBody& body);

}  // namespace propfan::onnx
