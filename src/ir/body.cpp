// Inputs, copies and results of an inline body.
#include "ir/body.h"

#include "ir/build.h"

namespace propfan::ir {

BodyBuilder::BodyBuilder(Graph& outer) : outer_(outer), body_(std::make_shared<Graph>()) {
  body_->reserve_symbols(outer.symbol_count());
}

Expr BodyBuilder::take(Expr outer) {
  inputs_.push_back(outer);
  const Expr input = body_->add_input("", outer ? outer.type() : Type{.element = DataType::float32});
  return outer ? input : Expr{};
}

Expr BodyBuilder::recompute(Expr outer) {
  if (outer.is(Op::Reshape)) return reshape(recompute(outer->input(0)), outer.shape());
  return copy_body(*outer->graphs[0], *body_, [&](const Node& node) {
    return node.op == Op::Input ? take(outer->inputs[input_index(node)]) : Expr{};
  });
}

Node& BodyBuilder::finish(Op op, Attributes attributes, const Exprs& results) {
  std::vector<Type> types;
  for (const Expr result : results) {
    body_->add_output("", result);
    types.push_back(result.type());
  }
  body_->prune();
  return outer_.add_typed(op, inputs_, std::move(attributes), std::move(types), {body_});
}

Expr copy_body(const Graph& body, Graph& graph, const std::function<Expr(const Node&)>& given) {
  const std::vector<std::string> sources = graph.current_sources;
  Exprs values;
  for (const Node* node : body.nodes()) {
    graph.current_sources = node->sources.empty() ? sources : node->sources;
    Expr value = given(*node);
    if (!value && node->op != Op::Input) {
      Exprs operands;
      for (const Expr input : node->inputs) operands.push_back(input ? values[input->id] : Expr{});
      value = graph.add(node->op, std::move(operands), node->attributes).result();
    }
    values.push_back(value);
  }
  graph.current_sources = sources;
  return values[body.outputs()[0].value->id];
}

Expr copy_body(const Graph& body, const Exprs& inputs) {
  return copy_body(body, inputs.at(0).graph(),
                   [&](const Node& node) { return node.op == Op::Input ? inputs.at(input_index(node)) : Expr{}; });
}

}  // namespace propfan::ir
