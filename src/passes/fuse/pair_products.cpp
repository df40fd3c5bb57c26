// Puts the two products of a gate side by side, so that one kernel has both operands of each result.
#include <algorithm>
#include <map>

#include "ir/constant_reads.h"
#include "ir/product.h"
#include "ir/quantised_rows.h"
#include "passes/fuse/absorb_regions.h"
#include "passes/fuse/regions.h"
#include "passes/match.h"

namespace propfan::passes {
namespace {

using ir::Expr;
using ir::Node;
using ir::Op;

bool can_pair(const Node& node) {
  const auto is_constant = [](Expr x) { return !x || x.is(Op::Constant); };
  if (!is_matmul(node)) return false;
  const ir::ProductTerms terms = terms_of(node);
  return !terms.residual && !terms.scale && node.inputs[1].rank() == 2 && is_constant(without_view(node.input(1))) &&
         is_constant(terms.bias) && node.type().shape.back().known_divisor() % 32 == 0;
}

/// The first Map that combines what follows from `x` with another tensor; null if something else reads it before.
const Node* meeting_point(Expr x, const ir::Uses& uses) {
  for (int step = 0; step < 6; ++step) {
    // A square reads its operand twice.
    const std::vector<const Node*>& readers = uses.readers(*x.node);
    if (readers.empty() || uses.is_output(*x.node) || std::ranges::count(readers, readers[0]) != std::ssize(readers))
      break;
    const Expr next = readers[0]->result();
    if (!next.is(Op::Map) && !next.is(Op::Reshape)) break;
    const auto is_other = [&](Expr operand) { return operand != x && !is_literal(unbroadcast(operand)); };
    if (std::ranges::any_of(next->inputs, is_other)) return next.node;
    x = next;
  }
  return nullptr;
}

Expr side_by_side(ir::Rewriter& rewriter, const Node& first, const Node& second) {
  ir::Graph& graph = rewriter.graph();
  // The second's constants may come later in the old graph.
  const auto anew = [&](Expr old) {
    const Expr stored = constant(graph, ir::peek_value(without_view(old)->attributes));
    return old.is(Op::View) ? graph.add(Op::View, {stored}, old->attributes).result() : stored;
  };
  const auto bias_of = [&](const Node& node) {
    const Expr bias = terms_of(node).bias;
    return bias ? anew(bias) : filled(graph, node.type().element, {node.type().shape.back()}, 0);
  };
  const bool has_rows = ir::has_quantised_rows(first.attributes);
  const Expr weights = ir::concat({anew(first.inputs[1]), anew(second.inputs[1])}, has_rows ? 0 : 1);
  ir::ProductTerms terms;
  if (terms_of(first).bias || terms_of(second).bias) terms.bias = ir::concat({bias_of(first), bias_of(second)}, 0);
  absorb_sources(graph, second.result());
  return make_product(Op::MatMul, rewriter[first.inputs[0]], weights,
                      has_rows ? ir::QuantisedRows::read(first.attributes).written_to({}) : ir::Attributes(), terms);
}

bool have_weights_alike(const Node& a, const Node& b) {
  if (ir::has_quantised_rows(a.attributes) != ir::has_quantised_rows(b.attributes)) return false;
  return !ir::has_quantised_rows(a.attributes) ||
         ir::QuantisedRows::read(a.attributes) == ir::QuantisedRows::read(b.attributes);
}

}  // namespace

ir::GraphPtr pair_products(const ir::Graph& graph, const NodePredicate& accepts) {
  const ir::Uses uses(graph);
  std::map<const Node*, const Node*> waiting;   // by meeting point
  std::map<const Node*, const Node*> partners;  // both ways
  for (const Node* node : graph.nodes()) {
    const Node* meeting = can_pair(*node) && accepts(*node) ? meeting_point(node->result(), uses) : nullptr;
    if (meeting == nullptr) continue;
    const Node* other = waiting.try_emplace(meeting, node).first->second;
    if (other == node || partners.contains(other) || other->inputs[0] != node->inputs[0] ||
        other->type() != node->type() || !have_weights_alike(*other, *node))
      continue;
    partners[node] = other;
    partners[other] = node;
  }
  std::map<const Node*, Expr> pairs;  // by their second products
  const auto rule = [&](ir::Rewriter& rewriter, const Node& node) -> Expr {
    if (!partners.contains(&node)) return {};
    const Node& partner = *partners[&node];
    const bool is_first = node.id < partner.id;
    if (is_first) pairs[&partner] = side_by_side(rewriter, node, partner);
    const Dim& width = node.type().shape.back();
    const Expr half = slice_axis(pairs[is_first ? &partner : &node], -1, is_first ? 0 : width, width);
    const std::optional<ir::Scalar> activation = terms_of(node).activation;
    return activation ? map(*activation, half) : half;
  };
  return rewrite_values(graph, rule);
}

}  // namespace propfan::passes
