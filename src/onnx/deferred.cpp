// Packs nodes into a model of their own, and lowers that when the missing facts are known.
//
// The fragment's inputs are the Deferred node's. If a lowering needs a static shape, the node has one more input after
// them, with that shape as its value, and the attribute "shape_of" says whose it is. A lowering stops at the first
// fact that it lacks, so one that lacks several makes nested Deferred nodes, each with the facts so far baked in.
#include "onnx/deferred.h"

#include <algorithm>

#include "eval/evaluate.h"
#include "onnx/custom.h"
#include "onnx/deferred_shapes.h"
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
  if (std::optional<Dims> shape = deferred_shape(call)) types.at(0) = {call.value(0).element(), std::move(*shape)};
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

/// Lowers a node on tensors of each likely rank, so that a bad or unsupported attribute shows in the build.
void try_ranks(const Call& call) {
  constexpr int most_axes = 5;
  const NodeDef& node = call.node();
  const Operator* entry = Registry::find(node.domain, node.op_type, call.opset());
  if (entry == nullptr || node.has_subgraphs() || eval::find_custom(node.domain, node.op_type)) return;
  const std::vector<TypeRule> rules = type_rules(node, call.opset());
  const ModelDef no_model;
  Import import(no_model);
  std::exception_ptr refusal;
  for (int rank = 1; rank <= most_axes; ++rank) {
    ir::Graph scratch;
    Scope scope(import, scratch, call.scope().opsets(), 0);
    Exprs inputs;
    for (const Expr value : call.values()) {
      const TypeRule rule = rules.empty() ? TypeRule{} : rules[inputs.size()];
      inputs.push_back(stand_in_for(value, scratch));
      if (!value || value.type().is_tensor() || value.type().kind == Kind::sequence) continue;
      DataType element = value.element() != DataType::undefined ? value.element() : rule.element;
      if (element == DataType::undefined) element = rule.is_index ? DataType::int64 : DataType::float32;
      const TypeDef guess{.kind = Kind::tensor, .element = element, .shape = Shape(rank, -1)};
      inputs.back() = stand_in(scratch, {make_type(scratch, guess)})[0];
    }
    try {
      Call trial(scope, node, call.opset(), std::move(inputs));
      static_cast<void>(entry->lower(trial));
      return;
    } catch (const Defer&) {
      return;
    } catch (const NodeFault&) {
      throw;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::unsupported) refusal = std::current_exception();
    }
  }
  if (refusal) std::rethrow_exception(refusal);
}

/// A Deferred node in the making.
class Fragment {
 public:
  Fragment(Scope& scope, const std::vector<const NodeDef*>& nodes) : scope_(scope) {
    model_.ir_version = scope.import().model.ir_version;
    model_.opsets = scope.opsets();
    for (const NodeDef* node : nodes) add(*node);
  }

  /// Has the fragment lowered anew for each value, or each shape, of the named input.
  void specialise_on(const std::string& name, Defer::Need need) {
    const std::vector<ValueDef>& declared = model_.graph.inputs;
    const std::int64_t index = std::ranges::find(declared, name, &ValueDef::name) - declared.begin();
    PROPFAN_ASSERT(index < std::ssize(declared));
    if (need == Defer::Need::value) static_inputs_ = {index};
    if (need != Defer::Need::shape) return;
    static_inputs_ = {std::ssize(inputs_)};
    attributes_.set_int("shape_of", index);
    inputs_.push_back(ir::dims_tensor(scope_.graph(), inputs_[index].shape()));
  }

  Exprs finish(const std::vector<std::string>& outputs, std::vector<ir::Type> types) {
    for (std::size_t i = 0; i < outputs.size(); ++i)
      model_.graph.outputs.push_back({outputs[i], declare_type(types[i])});
    attributes_.set_text("model", write_model(model_)).set_ints("static_inputs", static_inputs_);
    attributes_.set_int("stream", scope_.import().next_stream());
    attributes_.set_int("group_levels", std::max(scope_.group_levels() - 1, 0));
    ir::Node& deferred = scope_.graph().add_typed(ir::Op::Deferred, inputs_, attributes_, std::move(types));
    deferred.sources.clear();
    for (const NodeDef& node : model_.graph.nodes) {
      if (deferred.sources.empty() || deferred.sources.back() != node.name) deferred.sources.push_back(node.name);
    }
    return deferred.results();
  }

 private:
  void add(NodeDef node) {
    node.name = scope_.source_of(node);
    for (std::string& name : node.inputs) {
      if (!defined_.contains(name) && !scope_.find(name)) name.clear();
    }
    for (const std::string& name : node.reads()) {
      if (defined_.insert(name).second) provide(name);
    }
    defined_.insert(node.outputs.begin(), node.outputs.end());
    const bool may_call = scope_.import().find_function(node) != nullptr || node.has_subgraphs();
    if (may_call && model_.functions.empty()) model_.functions = scope_.import().model.functions;
    model_.graph.nodes.push_back(std::move(node));
  }

  void provide(const std::string& name) {
    const Expr value = scope_.find(name);
    if (!value) unsupported("a subgraph reads '{}', which the function's caller left out", name);
    if (const auto tensor = small_constant(value)) {
      model_.graph.initializers.push_back({name, *tensor});
    } else {
      model_.graph.inputs.push_back({name, declare_type(value.type())});
      inputs_.push_back(value);
    }
  }

  Scope& scope_;
  ModelDef model_;
  std::unordered_set<std::string> defined_;
  Exprs inputs_;
  Ints static_inputs_;
  ir::Attributes attributes_;
};

}  // namespace

Exprs stand_in(ir::Graph& graph, std::vector<ir::Type> types) {
  return graph.add_typed(ir::Op::Deferred, {}, {}, std::move(types)).results();
}

Expr stand_in_for(Expr value, ir::Graph& graph) {
  if (!value) return {};
  if (value.is(ir::Op::Constant)) return ir::constant(graph, value->attributes.tensor("value"));
  return stand_in(graph, {make_type(graph, declare_type(value.type()))})[0];
}

Exprs defer(const Call& call, const Defer& reason) {
  check_subgraphs(call);
  if (reason.need == Defer::Need::type && !call.scope().import().was_built) try_ranks(call);
  const NodeDef& node = call.node();
  Fragment fragment(call.scope(), {&node});
  fragment.specialise_on(node.inputs[reason.input], reason.need);
  const std::vector<ir::Type> all_types = result_types(call);
  std::vector<std::string> outputs;
  std::vector<ir::Type> types;
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    if (!call.has_output(i)) continue;
    outputs.push_back(node.outputs[i]);
    types.push_back(all_types[i]);
  }
  Exprs results = fragment.finish(outputs, std::move(types));
  for (std::int64_t i = 0; i < std::ssize(node.outputs); ++i) {
    if (!call.has_output(i)) results.insert(results.begin() + i, Expr{});
  }
  return results;
}

Exprs defer_together(Scope& scope, const std::vector<const NodeDef*>& nodes, const std::vector<std::string>& outputs,
                     std::vector<ir::Type> types) {
  return Fragment(scope, nodes).finish(outputs, std::move(types));
}

ir::GraphPtr lower_deferred(const ir::Node& node, std::span<const Value> inputs) {
  const ModelDef fragment = read_model(std::as_bytes(std::span(node.attributes.text("model"))), "", "a deferred node");
  const std::vector<ValueDef>& declared = fragment.graph.inputs;
  const std::int64_t shape_of = node.attributes.has("shape_of") ? node.attributes.integer("shape_of") : -1;
  if (inputs.size() != declared.size() + (shape_of >= 0 ? 1 : 0) ||
      fragment.graph.outputs.size() != node.types.size() || fragment.graph.nodes.empty() ||
      std::ranges::count(fragment.graph.outputs, "", &ValueDef::name) != 0) {
    fail(ErrorCode::invalid_engine, "a deferred node does not match the ONNX fragment that it holds");
  }

  auto graph = std::make_shared<ir::Graph>();
  Import import(fragment);
  import.was_built = true;
  import.stream = node.attributes.integer("stream");
  const std::int64_t levels = node.attributes.has("group_levels") ? node.attributes.integer("group_levels") : 0;
  Scope scope(import, *graph, fragment.opsets,
              static_cast<int>(std::min<std::int64_t>(levels, Scope::kMostGroupLevels)));
  const Ints& static_inputs = node.attributes.ints("static_inputs");
  for (std::int64_t i = 0; i < std::ssize(declared); ++i) {
    const std::string& name = declared[i].name;
    if (inputs[i].kind() == Value::Kind::none && std::ranges::count(fragment.graph.nodes.at(0).inputs, name) > 0) {
      fail(ErrorCode::invalid_input, "'{}' must be a tensor, but is an empty optional", name);
    }
    TypeDef type = refine(declared[i].type, inputs[i]);
    if (i == shape_of) type.shape = to_integers(inputs.back().tensor());
    Expr value = graph->add_input(name, make_type(*graph, type));
    if (const Expr outer = node.input(i); outer.is(ir::Op::Constant)) {
      value = stand_in_for(outer, *graph);
    } else if (std::ranges::count(static_inputs, i) > 0) {
      value = ir::constant(*graph, Tensor::copy_of(inputs[i].tensor()));
    }
    scope.bind(name, value);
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
