// Moves the bias, residual and activation that follow a MatMul or Conv into it.
#include <algorithm>
#include <unordered_map>

#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

struct Epilogue {
  const Node* product = nullptr;
  Expr bias;
  Expr residual;
  Expr activation;
  Expr end;  // the last node that it takes in
};

/// Follows the product's readers for as long as each is the only one. Reshapes between them move no element.
Epilogue find_epilogue(const Node& node, const Uses& uses, const std::vector<bool>& claimed) {
  Epilogue found{.product = &node};
  Expr value = node.result();
  for (Expr next; (next = only_reader(uses, value)) && !claimed[next->id]; value = next) {
    if (next.is(Op::Reshape)) continue;
    if (is_epilogue_activation(next)) {
      found.end = found.activation = next;
      break;
    }
    if (!next.is(Scalar::add)) break;
    const Expr term = other_operand(*next.node, value);
    if (const Expr vector = repeated_vector(term, node.result().dim(-1)); vector && !found.bias) {
      found.bias = vector;
    } else if (!term.is(Op::Broadcast) && !found.residual) {
      found.residual = term;
    } else {
      break;
    }
    found.end = next;
  }
  return found;
}

Expr build(const Rewriter& rewriter, const Epilogue& epilogue) {
  const Node& node = *epilogue.product;
  const Dims& shape = node.type().shape;
  Exprs inputs = {rewriter[node.input(0)], rewriter[node.input(1)]};
  if (epilogue.bias) inputs.push_back(reshape(rewriter[epilogue.bias], {shape.back()}));
  if (epilogue.residual) {
    inputs.resize(3);
    inputs.push_back(reshape(rewriter[epilogue.residual], shape));
  }
  for (Expr step = node.result(); step != epilogue.end; step = only_reader(rewriter.uses(), step)) {
    absorb_sources(rewriter.graph(), step);
  }
  Attributes attributes = node.attributes;
  if (epilogue.activation) attributes.set_text("activation", to_string(epilogue.activation->scalar));
  return reshape(rewriter.graph().add(node.op, std::move(inputs), std::move(attributes)).result(),
                 epilogue.end.shape());
}

}  // namespace

GraphPtr fuse_epilogues(const Graph& graph, const NodePredicate& accepts) {
  const Uses uses(graph);
  std::vector<bool> claimed(graph.nodes().size());
  std::unordered_map<const Node*, Epilogue> by_end;
  // Backwards, so that of two products with a common sum the later takes the earlier as its residual.
  for (auto place = graph.nodes().rbegin(); place != graph.nodes().rend(); ++place) {
    const Node& node = **place;
    if (node.op != Op::MatMul && node.op != Op::Conv) continue;
    if (node.inputs.size() > 2 || activation_of(node) || !is_arithmetic_float(node.type().element)) continue;
    const Epilogue epilogue = find_epilogue(node, uses, claimed);
    if (!epilogue.end || !accepts(node)) continue;
    for (Expr value = node.result(); value != epilogue.end;) {
      value = only_reader(uses, value);
      claimed[value->id] = true;
    }
    by_end[epilogue.end.node] = epilogue;
  }
  return after("fuse_epilogues", rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
                 const auto found = by_end.find(&node);
                 return found == by_end.end() ? Expr{} : build(rewriter, found->second);
               }));
}

}  // namespace propfan::passes
