// Says what each step computes, and which ONNX nodes it stands for.
#include "runtime/layers.h"

#include <algorithm>

#include "eval/custom_operators.h"
#include "ir/product.h"
#include "ir/quantised_rows.h"
#include "ir/recurrence.h"
#include "ir/scalar_ops.h"
#include "runtime/routine.h"

namespace propfan::runtime {
namespace {

bool is_step(const ir::Node& node) {
  return node.op != ir::Op::Input && node.op != ir::Op::Constant && !is_alias(node);
}

std::string describe_codes(const ir::Attributes& attributes) {
  if (!has_quantised_rows(attributes)) return {};
  return text(" of {} bits in blocks of {}", attributes.integer("bits"), attributes.integer("block"));
}

std::string operation(const ir::Node& node);

/// "[add relu]", for the nodes of a body from the id `first` on, other than its core.
std::string describe_body(const ir::Node& node, int first = 0) {
  std::vector<std::string> parts;
  for (const ir::Node* inner : std::span(node.graphs.at(0)->nodes()).subspan(first)) {
    if (is_step(*inner) && inner->op != ir::Op::Broadcast && inner != core_of(node)) parts.push_back(operation(*inner));
  }
  return text("[{}]", parts.empty() ? "copy" : join(parts, " "));
}

std::string describe_product(const ir::Node& node) {
  const ir::Product product(node);
  const ir::Node& core = product.core;
  const bool norms_operand = product.norm != nullptr && product.normalised_input() == 0;
  std::string result = text("{}{}", norms_operand ? "Norm, " : "", to_string(core.op));
  if (is_8_bit_product(node) || is_integer_product(node)) result += text(" in {}", node.inputs[0].element());
  Dims weights = core.inputs[1].shape();
  if (has_quantised_rows(core.attributes)) weights = {core.attributes.integer("columns"), weights[0]};
  result += text(" {} by {}", to_string(core.inputs[0].shape()), to_string(weights)) + describe_codes(core.attributes);
  if (product.terms.bias) result += " + bias";
  if (product.terms.residual)
    result += product.norm != nullptr && !norms_operand ? " + Norm of residual" : " + residual";
  if (product.terms.activation) result += text(" + {}", to_string(*product.terms.activation));
  return product.has_rest ? result + " + " + describe_body(node, product.finished->id + 1) : result;
}

std::string operation(const ir::Node& node) {
  const ir::Attributes& attributes = node.attributes;
  if (node.op == ir::Op::Map) return to_string(node.scalar);
  if (node.op == ir::Op::Host || node.op == ir::Op::Custom) return attributes.text("name");
  if (is_matmul_or_conv(node)) return describe_product(node);
  if (node.op == ir::Op::Fused) {
    const ir::Node* core = core_of(node);
    return (core != nullptr ? operation(*core) + " + " : attributes.text("form")) + describe_body(node);
  }
  std::string result = to_string(node.op);
  if (node.op == ir::Op::Recurrence) {
    const ir::Recurrence recurrence(node);
    result += text(" of {} steps", to_string(recurrence.steps));
    if (recurrence.chains > 1) result += text(" in {} chains", recurrence.chains);
    for (const ir::Node* product : recurrence.products) {
      result += text(", {} by {}", to_string(product->inputs[0].shape()), to_string(product->inputs[1].shape()));
    }
  }
  if (attributes.has("op")) result += "." + attributes.text("op");
  if (node.op == ir::Op::Dequantise) result += describe_codes(attributes);
  if (node.op == ir::Op::Attention || node.op == ir::Op::CachedAttention) {
    if (attributes.has("cap")) result += " + cap";
    if (node.input(node.op == ir::Op::Attention ? 3 : 6)) result += " + mask";
    if (attributes.flag("causal")) result += " + causal";
    if (node.op == ir::Op::CachedAttention && node.input(7)) result += " + sinks";
  }
  return result;
}

void add_sources(const ir::Node& node, std::vector<std::string>& sources) {
  // An alias is no step of its own, so its reader stands for it.
  for (const ir::Expr input : node.inputs) {
    if (input && is_alias(*input.node)) add_sources(*input.node, sources);
  }
  for (const std::string& source : node.sources) {
    if (std::ranges::count(sources, source) == 0) sources.push_back(source);
  }
}

Layer describe_with(const ir::Node& node, std::string tactic, bool on_host) {
  const ir::Node* core = core_of(node);
  Layer layer = {to_string(core != nullptr ? core->op : node.op), operation(node), std::move(tactic), {}, on_host};
  std::vector<std::string> types;
  types.reserve(node.types.size());
  for (const ir::Type& type : node.types) types.push_back(to_string(type));
  if (!types.empty()) layer.detail += " -> " + join(types);
  add_sources(node, layer.sources);
  if (core != nullptr) {
    layer.type = core->inputs[0].element();
  } else if (node.op == ir::Op::Recurrence) {
    layer.type = ir::Recurrence(node).products[0]->type().element;
  } else if (!node.types.empty()) {
    layer.type = node.type().element;
  }
  return layer;
}

void append(std::vector<Layer>& layers, const std::vector<Layer>& more) {
  layers.insert(layers.end(), more.begin(), more.end());
}

}  // namespace

Layer describe_layer(const ir::Node& node) {
  return describe_with(node, ir::is_dynamic(node.op) ? "runtime" : "reference", true);
}

Layer describe_layer(const Task& task) { return describe_with(*task.node, task.kernel->tactic(), task.on_host); }

std::vector<Layer> list_layers(const Program& program) {
  std::vector<Layer> layers;
  for (const Phase& phase : program.phases()) {
    if (phase.compiled.load(std::memory_order_acquire)) {
      for (const Step& step : phase.steps) {
        if (!step.segment) {
          layers.push_back(describe_layer(*step.host_node));
          continue;
        }
        for (const Task& task : step.segment->tasks()) layers.push_back(describe_layer(task));
      }
    } else {
      for (const ir::Node* node : phase.nodes) layers.push_back(describe_with(*node, "chosen on first use", false));
    }
    if (phase.dynamic != nullptr) layers.push_back(describe_layer(*phase.dynamic));
    if (phase.custom) layers.back().on_host = !phase.custom->on_gpu();
    for (const auto& routine : phase.routines) append(layers, list_layers(routine->first_program()));
  }
  return layers;
}

std::vector<Layer> list_layers(const ir::Graph& graph) {
  std::vector<Layer> layers;
  for (const ir::Node* node : graph.nodes()) {
    if (is_step(*node)) layers.push_back(describe_with(*node, "none", ir::is_dynamic(node->op)));
    for (const ir::GraphPtr& inner : node->graphs) append(layers, list_layers(*inner));
  }
  return layers;
}

}  // namespace propfan::runtime
