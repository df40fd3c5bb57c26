// Sends each node to the function for its primitive, and evaluates constant expressions.
#include "eval/evaluate.h"

#include <algorithm>
#include <map>

#include "core/limits.h"
#include "eval/call.h"
#include "eval/copy.h"
#include "ir/body.h"
#include "ir/quantised_rows.h"

namespace propfan::eval {
namespace {

using ir::Op;

bool can_be_constant(const ir::Node& node) {
  const Op op = node.op;
  return op != Op::Input && op != Op::Random && !is_device_only(op) && !is_dynamic(op) && symbols_used(node).empty();
}

void evaluate_body(const Call& call, ir::RandomKeys random_keys) {
  const ir::Graph& body = *call.node.graphs.at(0);
  std::vector<const void*> values(body.nodes().size());
  std::vector<Tensor> storage;
  for (const ir::Node* node : body.nodes()) {
    if (node->op == Op::Input) {
      values[node->id] = call.inputs[ir::input_index(*node)];
      continue;
    }
    std::vector<const void*> operands;
    for (const ir::Expr input : node->inputs) operands.push_back(input ? values[input->id] : nullptr);
    const Shape shape = propfan::evaluate(node->type().shape, call.symbols);
    void* const result = storage.emplace_back(node->type().element, shape).data();
    evaluate(*node, call.symbols, operands, {&result, 1}, random_keys);
    values[node->id] = result;
  }
  for (std::size_t i = 0; i < body.outputs().size(); ++i) {
    const ir::Expr result = body.outputs()[i].value;
    copy_elements(result.element(), values[result->id], call.outputs[i],
                  product(result.shape()).evaluate(call.symbols));
  }
}

}  // namespace

void evaluate(const ir::Node& node, SymbolValues symbols, std::span<const void* const> inputs,
              std::span<void* const> outputs, ir::RandomKeys random_keys, const std::function<void()>& checkpoint) {
  const Call call{node, symbols, inputs, outputs};
  const DataType type = call.output_type();
  const std::int64_t count = element_count(call.output_shape());
  if (count == 0) return;
  // clang-format off
  switch (node.op) {
    case Op::Constant: return copy_elements(type, node.attributes.tensor("value").data(), outputs[0], count);
    case Op::Dims: return convert(call.numbers("values").data(), DataType::int64, outputs[0], type, count);
    case Op::Map: return map(call);
    case Op::Iota: return iota(call);
    case Op::Random: return random(call, random_keys);
    case Op::Reshape:
      PROPFAN_ASSERT(element_count(call.input_shape(0)) == count);
      return copy_elements(type, inputs[0], outputs[0], count);
    case Op::Transpose: return transpose(call);
    case Op::Broadcast: return broadcast(call);
    case Op::Slice: return slice(call);
    case Op::Pad: return pad(call);
    case Op::Concat: return concat(call);
    case Op::Gather: return gather(call);
    case Op::Scatter: return scatter(call);
    case Op::Reduce: return reduce(call);
    case Op::ArgReduce: return arg_reduce(call);
    case Op::PrefixScan: return prefix_scan(call);
    case Op::Window: return window(call);
    case Op::MatMul: return has_quantised_rows(node.attributes) ? matmul_quantised(call) : matmul(call);
    case Op::Conv: return conv(call);
    case Op::Sort: return sort(call);
    case Op::Suppress: return suppress(call, checkpoint);
    case Op::Norm: return norm(call);
    case Op::Softmax: return softmax(call);
    case Op::Attention: return attention(call);
    case Op::ConvTranspose: return conv_transpose(call);
    case Op::Dequantise: return dequantise(call);
    case Op::Fused: case Op::Product: return evaluate_body(call, random_keys);
    default: fail(ErrorCode::internal, "{} cannot be evaluated by itself", describe(node));
  }
  // clang-format on
}

std::vector<Tensor> evaluate(const ir::Node& node, SymbolValues symbols, std::span<const Tensor> inputs) {
  if (node.op == Op::Constant) return {node.attributes.tensor("value")};
  if (node.op == Op::Reshape) return {inputs[0].reshaped(propfan::evaluate(node.type().shape, symbols))};
  std::vector<const void*> sources;
  sources.reserve(inputs.size());
  for (const Tensor& input : inputs) sources.push_back(input.data());
  std::vector<Tensor> results;
  std::vector<void*> targets;
  for (const ir::Type& type : node.types) {
    results.emplace_back(type.element, propfan::evaluate(type.shape, symbols));
    targets.push_back(results.back().data());
  }
  evaluate(node, symbols, sources, targets);
  return results;
}

std::optional<Tensor> constant_value(ir::Expr x) {
  struct Needed {
    const ir::Node* node = nullptr;
    int readers = 0;
    std::vector<Tensor> results;
  };
  std::map<int, Needed> needed;  // by id, which is an order in which they can run
  for (std::vector<const ir::Node*> pending{x.node}; !pending.empty();) {
    const ir::Node* node = pending.back();
    pending.pop_back();
    if (needed[node->id].readers++ > 0) continue;
    if (!can_be_constant(*node)) return std::nullopt;
    needed[node->id].node = node;
    for (const ir::Expr input : node->inputs) {
      if (input) pending.push_back(input.node);
    }
  }
  double given = 0;
  double largest = 0;
  for (const auto& [id, entry] : needed) {
    const auto count = static_cast<double>(product(entry.node->type().shape).constant());
    given += entry.node->op == Op::Constant ? count : 0;
    largest = std::max(largest, count);
  }
  if (largest > limits::folded_elements + limits::folded_growth * given) return std::nullopt;
  for (auto& [id, entry] : needed) {
    std::vector<Tensor> inputs;
    for (const ir::Expr input : entry.node->inputs) {
      inputs.push_back(input ? needed[input->id].results[input.index] : Tensor());
      if (input && --needed[input->id].readers == 0) needed[input->id].results.clear();
    }
    entry.results = evaluate(*entry.node, {}, inputs);
  }
  return needed[x->id].results[x.index];
}

}  // namespace propfan::eval
