// Keeps names unique in an edited model, and drops what the edits left unused.
#include "onnx/editor.h"

#include <algorithm>

#include "eval/evaluate.h"

namespace propfan::onnx {

Editor::Editor(ModelDef model)
    : original_(std::move(model)), edited_(original_), import_(original_), scope_(import_, graph_, original_.opsets) {
  lower_model(scope_);
  edited_.graph.nodes.clear();
  take_names(original_.graph);
  for (const NodeDef& node : original_.graph.nodes) {
    for (const std::string& output : node.outputs) producers_[output] = &node;
  }
}

void Editor::take_names(const GraphDef& graph) {
  for (const ValueDef& input : graph.inputs) names_.insert(input.name);
  for (const Initializer& initializer : graph.initializers) names_.insert(initializer.name);
  for (const NodeDef& node : graph.nodes) {
    names_.insert(node.name);
    names_.insert(node.outputs.begin(), node.outputs.end());
    for (const AttributeDef& attribute : node.attributes) {
      if (const auto* inner = std::get_if<GraphDefPtr>(&attribute.value)) take_names(**inner);
    }
  }
}

const NodeDef* Editor::producer(const std::string& tensor) const {
  const auto found = producers_.find(tensor);
  return found == producers_.end() ? nullptr : found->second;
}

Expr Editor::value_of(const std::string& tensor) const {
  try {
    return scope_.find(tensor);
  } catch (const Error&) {
    return {};  // it is inside a part that is lowered at run time
  }
}

DataType Editor::element_type(const std::string& tensor) const {
  const Expr value = value_of(tensor);
  return value && value.type().is_tensor() ? value.element() : DataType::undefined;
}

std::optional<Tensor> Editor::constant(const std::string& tensor) const {
  const Expr value = value_of(tensor);
  return value ? eval::constant_value(value) : std::nullopt;
}

std::string Editor::new_name(std::string wish) {
  while (!names_.insert(wish).second) wish += '_';
  return wish;
}

std::string Editor::add_constant(const std::string& wish, Tensor value) {
  return edited_.graph.initializers.emplace_back(new_name(wish), std::move(value)).name;
}

void Editor::add(NodeDef node) { edited_.graph.nodes.push_back(std::move(node)); }

std::string Editor::add(const std::string& op, std::vector<std::string> inputs, const std::string& output,
                        std::vector<AttributeDef> attributes) {
  add({new_name(output + "/" + op), op, "", "", std::move(inputs), {output}, std::move(attributes)});
  return output;
}

std::string Editor::finish(std::int64_t ir_version) {
  GraphDef& graph = edited_.graph;
  std::set<std::string> needed;
  for (const ValueDef& output : graph.outputs) needed.insert(output.name);
  std::vector<NodeDef> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, [&](const std::string& name) { return needed.contains(name); })) continue;
    for (std::string& name : node->reads()) needed.insert(std::move(name));
    kept.push_back(std::move(*node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
  std::erase_if(graph.initializers, [&](const Initializer& item) { return !needed.contains(item.name); });
  std::erase_if(graph.value_info, [&](const ValueDef& item) { return !needed.contains(item.name); });
  edited_.ir_version = std::max(edited_.ir_version, ir_version);
  return write_model(edited_);
}

}  // namespace propfan::onnx
