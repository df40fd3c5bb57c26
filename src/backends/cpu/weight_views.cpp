// Hides weights from constant folding behind Views.
#include "backends/cpu/weight_views.h"

#include "backends/cpu/panels.h"
#include "ir/rewrite.h"
#include "passes/match.h"
#include "passes/simplify/store_once.h"

namespace propfan::cpu {

using namespace ir;

namespace {

Expr view_of(Expr constant, const Dims& shape, const Dims& strides, bool is_tied) {
  Attributes view;
  view.set_dims("shape", shape).set_dims("strides", strides).set_dim("offset", 0).set_int("weights", 1);
  if (is_tied) view.set_int("tied", 1);
  return constant.graph().add(Op::View, {constant}, view).result();
}

}  // namespace

GraphPtr view_weights(const Graph& graph, const Routines& simd) {
  const auto is_narrow = [&](Expr x) {
    return x.is(Op::Constant) && suits_narrow_panels(simd, x.element(), product(x.shape()).constant());
  };
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op == Op::MatMul && is_narrow(node.input(1))) {
      const Dims& shape = node.input(1).shape();
      const Expr weights = view_of(rewriter[node.input(1)], shape, dense_strides(shape), false);
      return passes::rebuild(node, {rewriter[node.input(0)], weights});
    }
    if (!passes::is_tied_transpose(node, rewriter.uses())) return {};
    if (node.type().element != DataType::float32 && !is_narrow(node.input(0))) return {};
    const Dims& shape = node.type().shape;
    return view_of(rewriter[node.input(0)], shape, {1, shape[0]}, true);
  });
}

}  // namespace propfan::cpu
