// The parts of a Recurrence node.
#include "ir/recurrence.h"

#include <algorithm>

namespace propfan::ir {

Recurrence::Recurrence(const Node& recurrence)
    : node(recurrence),
      step(*node.graphs.at(0)),
      chains(node.inputs.size() / step.inputs().size()),
      states(node.attributes.integer("states")),
      steps(node.attributes.dim("steps")),
      batch(node.type().shape[0]),
      hidden(node.type().shape[1].constant()) {
  std::ranges::copy_if(step.nodes(), std::back_inserter(products),
                       [](const Node* inner) { return inner->op == Op::MatMul; });
}

Recurrence::Role Recurrence::role(std::size_t input) const {
  if (input % step.inputs().size() < states) return Role::state;
  return node.inputs[input].rank() == 3 ? Role::stream : Role::weights;
}

std::size_t Recurrence::input(std::size_t chain, std::size_t index) const {
  return chain * step.inputs().size() + index;
}

std::size_t Recurrence::result(std::size_t chain, std::size_t index) const {
  return chain * step.outputs().size() + index;
}

std::size_t Recurrence::weights(std::size_t product) const {
  return products[product]->inputs[1]->attributes.integer("index");
}

Expr Recurrence::weights_of(std::size_t chain, std::size_t product) const {
  return node.inputs[input(chain, weights(product))];
}

Exprs Recurrence::outputs() const {
  Exprs values;
  for (const Port& port : step.outputs()) values.push_back(port.value);
  return values;
}

std::int64_t Recurrence::gates(std::size_t product) const {
  return products[product]->type().shape[1].constant() / hidden;
}

std::optional<Recurrence::Gate> Recurrence::gate(const Node& inner) const {
  const bool is_slice = inner.op == Op::Slice;
  const auto product = std::ranges::find(products, is_slice ? inner.inputs[0].node : &inner);
  if (product == products.end() || inner.type().shape[1] != hidden) return std::nullopt;
  return Gate{static_cast<std::size_t>(product - products.begin()),
              is_slice ? inner.attributes.dims("starts")[1].constant() / hidden : 0};
}

}  // namespace propfan::ir
