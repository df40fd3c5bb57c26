// Moves a cast to a narrower type back through the Gather or Concat that it reads, so that what is stored for that is
// small.
#include "backends/cuda/passes/lowering.h"
#include "core/types.h"
#include "passes/match.h"

namespace propfan::cuda {

using namespace ir;

GraphPtr narrow_early(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    const Expr wide = node.input(0);
    if (!passes::is_float_cast(node.result()) || size_of(node.type().element) >= size_of(wide.element())) return {};
    if (wide.is(Op::Concat) && rewriter.uses().has_one_reader(wide)) {
      Exprs parts = rewriter.inputs(*wide.node);
      for (Expr& part : parts) part = passes::rebuild(node, {part});
      return passes::rebuild(*wide.node, parts);
    }
    Exprs gathers;
    Expr source = wide;
    for (; source.is(Op::Gather) && rewriter.uses().has_one_reader(source); source = source->input(0)) {
      gathers.push_back(source);
    }
    if (gathers.empty() || !source.is(Op::Map) || !rewriter.uses().has_one_reader(source)) return {};
    Expr narrow = passes::rebuild(node, {rewriter[source]});
    for (auto step = gathers.rbegin(); step != gathers.rend(); ++step) {
      narrow = passes::rebuild(*step->node, {narrow, rewriter[(*step)->input(1)]});
    }
    return narrow;
  });
}

}  // namespace propfan::cuda
