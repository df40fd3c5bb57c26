// Packs one node into a model of its own, and lowers that when the missing facts are known.
//
// The fragment's inputs are the Deferred node's. If a lowering needs a static shape, the node has one more input after
// them, with that shape as its value, and the attribute "shape_of" says whose it is. A lowering stops at the first
// fact that it lacks, so one that lacks several makes nested Deferred nodes, each with the facts so far baked in.
#include "onnx/deferred.h"

#include <algorithm>

#include "eval/evaluate.h"
#include "onnx/import.h"
#include "onnx/schemas.h"
#include "onnx/scope.h"

namespace propfan::onnx {
namespace {

using Kind = ir::Type::Kind;

/// Constants up to this size go inside the fragment; weights stay outside, to be stored once.
constexpr std::int64_t kMostEmbeddedElements = 256;

std::optional<Tensor> small_constant(Expr value) {
  if (!value.type().is_tensor() || !is_static(value.shape())) return std::nullopt;
  if (product(value.shape()).constant() > kMostEmbeddedElements) return std::nullopt;
  return eval::constant_value(value);
}

std::vector<ir::Type> result_types(const Call& call) {
  std::vector<ir::Type> types = signature_types(call.node(), call.opset(), call.values());
  for (std::size_t i = 0; i < types.size(); ++i) {
    const TypeDef* declared = call.scope().declared_type(call.node().outputs[i], false);
    if (declared == nullptr || !declared->unsupported.empty()) continue;
    if (types[i].element == DataType::undefined) types[i].element = declared->element;
    if (types[i].kind == Kind::unknown) {
      types[i].kind = declared->kind == Kind::tensor ? Kind::unranked : declared->kind;
      types[i].optional = declared->optional;
    }
  }
  return types;
}

/// The declared type, completed by what the value shows.
TypeDef refine(TypeDef declared, const Value& value) {
  if (value.kind() == Value::Kind::none) {
    declared.optional = true;
    return declared;
  }
  if (value.kind() == Value::Kind::sequence) {
    return {.kind = Kind::sequence,
            .element = value.sequence().empty() ? declared.element : value.sequence().front().type()};
  }
  const Tensor& tensor = value.tensor();
  if (declared.kind != Kind::tensor || declared.shape.size() != tensor.shape().size()) {
    declared.shape.assign(tensor.shape().size(), -1);
  }
  return {.kind = Kind::tensor, .element = tensor.type(), .shape = declared.shape};
}

/// Lowers a deferred node's subgraphs on values of unknown type, so that what they lack shows in the build.
void check_subgraphs(const Call& call) {
  const std::vector<std::string> names = call.node().captures();
  for (const AttributeDef& attribute : call.node().attributes) {
    const auto* subgraph = std::get_if<GraphDefPtr>(&attribute.value);
    if (subgraph == nullptr) continue;
    ir::Graph scratch;
    scratch.current_sources = call.graph().current_sources;
    const auto unknown = [&](std::size_t count) { return stand_in(scratch, {count, {.kind = Kind::unknown}}); };
    call.scope().lower_subgraph(**subgraph, scratch, unknown((*subgraph)->inputs.size()), names, unknown(names.size()));
  }
}

}  // namespace

Exprs stand_in(ir::Graph& graph, std::vector<ir::Type> types) {
  return graph.add_typed(ir::Op::Deferred, {}, {}, std::move(types)).results();
}

Exprs defer(const Call& call, const Defer& reason) {
  check_subgraphs(call);
  Scope& scope = call.scope();
  NodeDef node = call.node();
  node.name = call.graph().current_sources.front();
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (!call.has_input(i)) node.inputs[i].clear();
  }

  ModelDef fragment{.ir_version = scope.import().model.ir_version, .opsets = scope.opsets()};
  fragment.opsets[node.domain] = call.opset();
  Exprs inputs;
  std::int64_t wanted = -1;
  for (const std::string& name : node.reads()) {
    const Expr value = scope.find(name);
    if (!value) unsupported("its subgraph reads '{}', which the function's caller left out", name);
    if (const auto tensor = small_constant(value)) {
      fragment.graph.initializers.push_back({name, *tensor});
      continue;
    }
    if (name == node.inputs[reason.input]) wanted = std::ssize(inputs);
    fragment.graph.inputs.push_back({name, declare_type(value.type())});
    inputs.push_back(value);
  }
  PROPFAN_ASSERT(wanted >= 0);

  ir::Attributes attributes;
  Ints static_inputs;
  if (reason.need == Defer::Need::value) static_inputs = {wanted};
  if (reason.need == Defer::Need::shape) {
    static_inputs = {std::ssize(inputs)};
    attributes.set_int("shape_of", wanted);
    inputs.push_back(ir::dims_tensor(call.graph(), inputs[wanted].shape()));
  }

  const std::vector<ir::Type> all_types = result_types(call);
  std::vector<ir::Type> types;
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    if (!call.has_output(i)) continue;
    fragment.graph.outputs.push_back({node.outputs[i]});
    types.push_back(all_types[i]);
  }
  const auto is_graph = [](const AttributeDef& item) { return std::holds_alternative<GraphDefPtr>(item.value); };
  if (std::ranges::any_of(node.attributes, is_graph)) fragment.functions = scope.import().model.functions;
  fragment.graph.nodes.push_back(std::move(node));

  attributes.set_text("model", write_model(fragment)).set_ints("static_inputs", static_inputs);
  attributes.set_int("stream", scope.import().next_stream());
  const ir::Node& deferred = call.graph().add_typed(ir::Op::Deferred, inputs, attributes, types);
  Exprs results;
  for (int next = 0; results.size() < call.output_count();) {
    results.push_back(call.has_output(results.size()) ? deferred.result(next++) : Expr{});
  }
  return results;
}

ir::GraphPtr lower_deferred(const ir::Node& node, std::span<const Value> inputs) {
  const ModelDef fragment = read_model(std::as_bytes(std::span(node.attributes.text("model"))), "", "a deferred node");
  const std::vector<ValueDef>& declared = fragment.graph.inputs;
  const std::int64_t shape_of = node.attributes.has("shape_of") ? node.attributes.integer("shape_of") : -1;
  if (inputs.size() != declared.size() + (shape_of >= 0 ? 1 : 0) ||
      fragment.graph.outputs.size() != node.types.size()) {
    fail(ErrorCode::invalid_engine, "a deferred node does not match the ONNX fragment that it holds");
  }

  auto graph = std::make_shared<ir::Graph>();
  Import import(fragment);
  import.stream = node.attributes.integer("stream");
  Scope scope(import, *graph, fragment.opsets);
  const Ints& static_inputs = node.attributes.ints("static_inputs");
  for (std::int64_t i = 0; i < std::ssize(declared); ++i) {
    const std::string& name = declared[i].name;
    if (inputs[i].kind() == Value::Kind::none && std::ranges::count(fragment.graph.nodes.at(0).inputs, name) > 0) {
      fail(ErrorCode::invalid_input, "'{}' must be a tensor, but is an empty optional", name);
    }
    TypeDef type = refine(declared[i].type, inputs[i]);
    if (i == shape_of) type.shape = to_integers(inputs.back().tensor());
    const Expr input = graph->add_input(name, make_type(*graph, type));
    const bool is_baked = std::ranges::count(static_inputs, i) > 0;
    scope.bind(name, is_baked ? ir::constant(*graph, Tensor::copy_of(inputs[i].tensor())) : input);
  }
  if (shape_of >= 0) graph->add_input("shape", {DataType::int64, {inputs.back().tensor().size()}});

  try {
    const Exprs outputs = scope.lower(fragment.graph);
    for (std::size_t i = 0; i < outputs.size(); ++i) graph->add_output(fragment.graph.outputs[i].name, outputs[i]);
  } catch (const Error& error) {
    // The node does not fit the values that this run gave it.
    throw Error(error.code() == ErrorCode::invalid_model ? ErrorCode::invalid_input : error.code(), error.what());
  }
  graph->prune();
  return graph;
}

}  // namespace propfan::onnx
