// Finds the biases on either side of a ReLU.
#include "quantisation/export_offsets.h"

#include <algorithm>

#include "core/types.h"

namespace propfan::quantisation {
namespace {

using onnx::NodeDef;

bool is(const NodeDef* node, std::string_view type) { return node && node->domain.empty() && node->op_type == type; }

bool has_bias(const NodeDef& node) { return node.inputs.size() > 2 && !node.inputs[2].empty(); }

class BiasFinder {
 public:
  BiasFinder(const onnx::Editor& editor, const std::set<std::string>& stored) : editor_(editor), stored_(stored) {
    for (const NodeDef& node : editor.original().graph.nodes) {
      for (const std::string& tensor : node.captures()) readers[tensor].push_back(nullptr);
      for (const std::string& tensor : node.inputs) readers[tensor].push_back(&node);
    }
    for (const onnx::ValueDef& output : editor.original().graph.outputs) readers[output.name].push_back(nullptr);
  }

  /// It has float32 constants for its weights and its bias, and is not quantised by the model.
  [[nodiscard]] bool is_editable(const NodeDef& node) const {
    const auto is_constant = [&](const std::string& tensor) {
      return editor_.element_type(tensor) == DataType::float32 && !is(editor_.producer(tensor), "DequantizeLinear") &&
             editor_.constant(tensor);
    };
    return node.outputs.size() == 1 && is_constant(node.inputs[1]) && (!has_bias(node) || is_constant(node.inputs[2]));
  }

  /// The node whose bias moves `tensor` for its one reader, and nothing else. Null if there is none.
  [[nodiscard]] const NodeDef* bias_of(const std::string& tensor, bool may_be_sum = true) const {
    const NodeDef* node = editor_.producer(tensor);
    if (readers.at(tensor).size() != 1 || stored_.contains(tensor)) return nullptr;
    if (is(node, "Conv") || is(node, "BatchNormalization")) return is_editable(*node) ? node : nullptr;
    if (!is(node, "Add") || !may_be_sum) return nullptr;
    const NodeDef* first = bias_of(node->inputs[0], false);
    return first ? first : bias_of(node->inputs[1], false);
  }

  std::map<std::string, std::vector<const NodeDef*>> readers;  // null for an output or a subgraph

 private:
  const onnx::Editor& editor_;
  const std::set<std::string>& stored_;
};

}  // namespace

Offsets place_offsets(const onnx::Editor& editor, const std::map<std::string, double>& wanted,
                      const std::set<std::string>& products, const std::set<std::string>& stored) {
  const BiasFinder finder(editor, stored);
  Offsets offsets;
  for (const auto& [tensor, offset] : wanted) {
    const NodeDef* relu = editor.producer(tensor);
    const NodeDef* before = is(relu, "Relu") ? finder.bias_of(relu->inputs[0]) : nullptr;
    if (!before || !finder.readers.contains(tensor)) continue;
    std::vector<const NodeDef*> after;  // null where a reader cannot make up for it
    for (const NodeDef* reader : finder.readers.at(tensor)) {
      if (is(reader, "Conv") && products.contains(reader->label()) && finder.is_editable(*reader)) continue;
      after.push_back(is(reader, "Add") ? finder.bias_of(reader->inputs[reader->inputs[0] == tensor ? 1 : 0])
                                        : nullptr);
    }
    if (std::ranges::count(after, nullptr) > 0) continue;
    offsets.tensors[tensor] = offset;
    offsets.biases[before->outputs[0]] -= offset;
    for (const NodeDef* node : after) offsets.biases[node->outputs[0]] += offset;
  }
  return offsets;
}

std::string changed_bias(onnx::Editor& editor, const NodeDef& node, const std::vector<double>& terms) {
  const std::int64_t channels = editor.constant(node.inputs[1]).value().shape().at(0);
  std::vector<double> bias(channels);
  if (has_bias(node)) bias = to_doubles(editor.constant(node.inputs[2]).value());
  for (std::size_t i = 0; i < bias.size(); ++i) bias[i] += terms[i % terms.size()];
  return editor.add_constant(node.outputs[0] + "_bias", make_tensor(DataType::float32, {channels}, bias));
}

}  // namespace propfan::quantisation
