// A union-find over the tensors, filled from the operators' schemas and the declared types.
#include "onnx/cut_types.h"

#include "core/limits.h"
#include "onnx/schemas.h"

namespace propfan::onnx {

CutTypes::CutTypes(const Scope& scope)
    : import_(scope.import()), nodes_left_(import_.model.graph.nodes.size() + limits::expanded_nodes) {
  const GraphDef& graph = import_.model.graph;
  for (const NodeDef& node : graph.nodes) {
    for (const std::string& name : node.outputs) {
      if (!name.empty()) fix(variable(main_, name), scope.find(name).element());
    }
  }
  visit(graph, import_.model.opsets, main_, 0);
  for (std::size_t i = flows_.size(); i-- > 0;) {
    variables_[flows_[i].first].is_sequence |= variables_[flows_[i].second].is_sequence;
  }
}

DataType CutTypes::element(const std::string& name) {
  const Variable& found = variables_[root(variable(main_, name))];
  return found.element == DataType::undefined && found.is_index ? DataType::int64 : found.element;
}

DataType CutTypes::guess(const std::string& name) {
  const DataType found = variables_[root(variable(main_, name))].guess;
  return found == DataType::undefined ? DataType::float32 : found;
}

bool CutTypes::is_sequence(const std::string& name) const {
  const auto found = main_.find(name);
  return found != main_.end() && variables_[found->second].is_sequence;
}

std::size_t CutTypes::variable(Names& names, const std::string& name) {
  // An empty name is a new tensor each time.
  const auto [entry, is_new] = names.try_emplace(name);
  if (is_new || name.empty()) entry->second = variables_.emplace_back(Variable{variables_.size()}).parent;
  return entry->second;
}

std::size_t CutTypes::root(std::size_t variable) {
  while (variables_[variable].parent != variable) {
    variable = variables_[variable].parent = variables_[variables_[variable].parent].parent;
  }
  return variable;
}

void CutTypes::fix(std::size_t variable, DataType element) {
  DataType& known = variables_[root(variable)].element;
  if (known == DataType::undefined) known = element;
}

void CutTypes::tie(std::size_t a, std::size_t b) {
  Variable& first = variables_[root(a)];
  Variable& second = variables_[root(b)];
  // A wrong declaration spreads no further.
  const bool differ = first.element != second.element;
  if (differ && first.element != DataType::undefined && second.element != DataType::undefined) return;
  if (first.element == DataType::undefined) first.element = second.element;
  if (first.guess == DataType::undefined) first.guess = second.guess;
  first.is_index = first.is_index || second.is_index;
  second.parent = first.parent;
}

void CutTypes::visit(const GraphDef& graph, const Opsets& opsets, Names& names, std::size_t depth) {
  if (depth > limits::nesting || graph.nodes.size() > nodes_left_) return;
  nodes_left_ -= graph.nodes.size();
  for (const auto& [name, tensor] : graph.initializers) fix(variable(names, name), tensor.type());
  for (const auto* values : {&graph.inputs, &graph.outputs, &graph.value_info}) {
    for (const ValueDef& value : *values) {
      const std::size_t own = variable(names, value.name);
      fix(own, value.type.element);
      variables_[own].is_sequence |= value.type.kind == ir::Type::Kind::sequence;
    }
  }
  for (const NodeDef& node : graph.nodes) {
    if (const FunctionDef* function = import_.find_function(node)) {
      Opsets inner = function->opsets;
      inner.insert(opsets.begin(), opsets.end());
      visit_body(node, function->instantiate(node), inner, names, depth);
      continue;
    }
    if (const auto opset = opsets.find(node.domain); opset != opsets.end()) visit_operator(node, opset->second, names);
    for (const AttributeDef& attribute : node.attributes) {
      if (const auto* body = std::get_if<GraphDefPtr>(&attribute.value)) visit_body(node, **body, opsets, names, depth);
    }
  }
}

void CutTypes::visit_operator(const NodeDef& node, int opset, Names& names) {
  std::map<std::string, std::size_t> groups;
  const std::vector<TypeRule> rules = type_rules(node, opset);
  for (std::size_t i = 0; i < rules.size(); ++i) {
    const std::size_t own =
        variable(names, i < node.inputs.size() ? node.inputs[i] : node.outputs[i - node.inputs.size()]);
    fix(own, rules[i].element);
    variables_[own].is_sequence |= rules[i].is_sequence;
    variables_[root(own)].is_index |= rules[i].is_index;
    if (rules[i].guess != DataType::undefined) variables_[root(own)].guess = rules[i].guess;
    if (!rules[i].group.empty()) tie(groups.try_emplace(rules[i].group, own).first->second, own);
  }
  if (!node.domain.empty() || node.outputs.empty()) return;
  const std::size_t result = variable(names, node.outputs[0]);
  if (node.op_type == "Identity" && !node.inputs.empty()) flows_.emplace_back(variable(names, node.inputs[0]), result);
  for (const AttributeDef& attribute : node.attributes) {
    const auto* tensor = std::get_if<Tensor>(&attribute.value);
    const auto* number = std::get_if<std::int64_t>(&attribute.value);
    if (tensor != nullptr && attribute.name == "value") fix(result, tensor->type());
    if (number != nullptr && attribute.name == "to" && is_data_type(*number))
      fix(result, static_cast<DataType>(*number));
  }
}

void CutTypes::visit_body(const NodeDef& node, const GraphDef& body, const Opsets& opsets, Names& names,
                          std::size_t depth) {
  const bool is_call = import_.find_function(node) != nullptr;
  Names inner;
  for (const std::string& name : is_call ? std::vector<std::string>() : body.captures)
    inner[name] = variable(names, name);
  const bool is_known = is_call || node.domain.empty();
  // A call's lists start together. Those of If, Loop, Scan and SequenceMap end together.
  const auto pair = [&](const std::vector<std::string>& outside, const std::vector<ValueDef>& inside, bool enters) {
    const std::size_t count = is_known ? std::min(outside.size(), inside.size()) : 0;
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t outer = variable(names, outside[is_call ? i : outside.size() - 1 - i]);
      const std::string& name = inside[is_call ? i : inside.size() - 1 - i].name;
      if (enters && is_call) inner[name] = outer;
      const std::size_t own = variable(inner, name);
      tie(outer, own);
      if (node.op_type != "SequenceMap") flows_.push_back(enters ? std::pair(outer, own) : std::pair(own, outer));
    }
  };
  pair(node.inputs, body.inputs, true);
  visit(body, opsets, inner, depth + 1);
  pair(node.outputs, body.outputs, false);
}

}  // namespace propfan::onnx
