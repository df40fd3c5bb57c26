// Rebuilds a product around the two halves of its weights.
#include "backends/cpu/paired_weights.h"

#include "backends/cpu/lower.h"
#include "backends/cpu/weight_views.h"
#include "eval/evaluate.h"
#include "ir/body.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cpu {

using namespace ir;

namespace {

bool is_pair(Expr weights) {
  if (!weights.is(Op::Concat) || weights.rank() != 2 || weights->attributes.integer("axis") != 1) return false;
  const Exprs& halves = weights->inputs;
  return halves.size() == 2 && stored_weights(halves[0]) && stored_weights(halves[1]) &&
         halves[0].type() == halves[1].type();
}

Expr absorb(Rewriter& rewriter, const Node& node) {
  if (!is_matmul(node) || !has_float_kernel(node) || !is_pair(node.input(1))) return {};
  Exprs inputs = rewriter.inputs(node);
  inputs.resize(second_half_input);
  inputs[1] = rewriter[node.input(1)->input(0)];
  inputs.push_back(rewriter[node.input(1)->input(1)]);
  Expr& bias = inputs[ProductInput::bias];
  if (const std::optional<Tensor> joined = bias && bias.is(Op::Concat) ? eval::constant_value(bias) : std::nullopt)
    bias = constant(rewriter.graph(), *joined);

  BodyBuilder body(rewriter.graph());
  for (Expr& input : inputs) input = body.take(input);
  inputs[1] = concat({inputs[1], inputs.back()}, 1);
  const Expr result = node.op == Op::Product
                          ? copy_body(*node.graphs[0], inputs)
                          : body.graph().add(Op::MatMul, {inputs[0], inputs[1]}, node.attributes).result();
  return body.finish(Op::Product, node.attributes, {result}).result();
}

}  // namespace

GraphPtr absorb_paired_weights(const Graph& graph) { return rewrite_values(graph, absorb); }

bool has_paired_weights(const Node& node) { return node.op == Op::Product && core_of(node)->input(1).is(Op::Concat); }

}  // namespace propfan::cpu
