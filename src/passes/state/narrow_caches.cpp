// cast(scale * repeat(cache)) becomes scale * repeat(cast(cache)).
#include "passes/state/narrow_caches.h"

#include <utility>

#include "core/types.h"
#include "ir/site.h"
#include "passes/match.h"
#include "passes/pass_list.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// Of a scale that is an ordinary number in any type.
constexpr double least_scale = 1e-3;

/// The operand that `x` is made from by one step which can follow the rounding instead.
Expr before_step(Expr x, bool passes_scales) {
  if (x.is(Op::Reshape) || x.is(Op::Transpose) || x.is(Op::Broadcast)) return x->input(0);
  if (!passes_scales || !x.is(Scalar::mul)) return {};
  const double scale = uniform_value(x->input(1)).value_or(0);
  return scale >= least_scale && scale <= 1 ? x->input(0) : Expr{};
}

}  // namespace

GraphPtr narrow_caches(const Graph& graph, const NodePredicate& is_guarded) {
  const auto rule = [&](Rewriter& rewriter, const Node& node) {
    const DataType type = node.type().element;
    if (!is_float_cast(node.result()) || !is_half(type) || node.input(0).element() != DataType::float32) return Expr{};
    Exprs steps;
    Expr source = node.input(0);
    while (const Expr next = before_step(source, type == DataType::bfloat16 || is_guarded(node))) {
      steps.insert(steps.begin(), std::exchange(source, next));
    }
    const bool may_be_cache =
        source.is(Op::Scatter) || (source.rank() == 4 && (source.is(Op::Concat) || source.is(Op::Input)));
    if (steps.empty() || !may_be_cache) return Expr{};
    Expr x = cast(rewriter[source], type);
    x.node->names[0] = Site::of(node).tensor;
    for (const Expr step : steps) {
      // In the form that the recognition of attention takes for a scale of halves.
      x = step.is(Op::Map) ? cast(cast(x, DataType::float32) * *uniform_value(step->input(1)), type)
                           : rebuild(*step.node, {x});
    }
    return x;
  };
  return after("narrow_caches", rewrite_values(graph, rule));
}

}  // namespace propfan::passes
