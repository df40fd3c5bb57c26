// Finds how to lower each node: a local function, a registered lowering, or libonnx's function body.
#include "onnx/scope.h"

#include <algorithm>

#include "core/limits.h"
#include "onnx/custom.h"
#include "onnx/deferred.h"
#include "onnx/schemas.h"
#include "onnx/worklist.h"

namespace propfan::onnx {
namespace {

/// Keeps a node on the import's stack, and as the source of what is added to the graph.
class Frame {
 public:
  Frame(Import& import, ir::Graph& graph, const NodeDef& node, const std::string& source)
      : import_(import),
        graph_(graph),
        outer_sources_(std::exchange(graph.current_sources, {source})),
        was_guessing_(import.guessing) {
    import.stack.push_back(&node);
  }
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;
  ~Frame() {
    import_.stack.pop_back();
    import_.guessing = was_guessing_;
    graph_.current_sources = std::move(outer_sources_);
  }

 private:
  Import& import_;
  ir::Graph& graph_;
  std::vector<std::string> outer_sources_;
  bool was_guessing_;
};

[[noreturn]] void refuse_expansion() {
  unsupported("functions and subgraphs expand to over {} nodes", limits::expanded_nodes);
}

[[noreturn]] void refuse_operator(const NodeDef& node, int opset) {
  for (const Operator& entry : Registry::all()) {
    if (entry.domain == node.domain && entry.name == node.op_type) {
      unsupported(
          "the operator is supported from opset {}, but the model imports opset {}; convert it with "
          "onnx.version_converter",
          entry.since, opset);
    }
  }
  if (node.domain == "com.microsoft.nchwc") {
    unsupported(
        "its layout depends on the processor that optimised the model, which the file does not name; use the original "
        "model, or save it with ORT_ENABLE_EXTENDED");
  }
  unsupported("the operator is not supported");
}

}  // namespace

Import::Import(const ModelDef& source) : model(source), nodes_left(source.graph.nodes.size() + limits::expanded_nodes) {
  for (const FunctionDef& function : source.functions) {
    functions_[{function.domain, function.name, function.overload}] = &function;
  }
}

const FunctionDef* Import::find_function(const NodeDef& node) const {
  const auto found = functions_.find({node.domain, node.op_type, node.overload});
  return found == functions_.end() ? nullptr : found->second;
}

std::size_t Import::expanded_size(const FunctionDef& function, std::size_t depth) {
  // A call of itself, or one too deep, counts as nothing here and is refused when it is lowered.
  if (depth > limits::nesting) return 0;
  const auto [entry, is_new] = sizes_.try_emplace(&function, 0);
  if (!is_new) return entry->second;
  std::size_t size = function.body.nodes.size();
  for (const NodeDef& node : function.body.nodes) {
    if (const FunctionDef* called = find_function(node)) size += expanded_size(*called, depth + 1);
  }
  return entry->second = std::min(size, limits::expanded_nodes + 1);
}

std::int64_t Import::next_stream() {
  return static_cast<std::int64_t>(scalar::mix(static_cast<std::uint64_t>(++stream)) >> 2U);
}

Scope::Scope(Import& import, ir::Graph& graph, Opsets opsets, int group_levels)
    : import_(import),
      graph_(graph),
      opsets_(std::move(opsets)),
      group_levels_(import.failures == nullptr ? group_levels : 0) {}

Scope Scope::nested(ir::Graph& graph) const {
  Scope inner(import_, graph, opsets_, group_levels_);
  inner.prefix_ = prefix_;
  inner.standing_for_ = standing_for_;
  return inner;
}

std::string Scope::source_of(const NodeDef& node) const {
  return standing_for_.empty() ? prefix_ + node.label() : standing_for_;
}

void Scope::bind(const std::string& name, Expr value) {
  if (value && value.rank() > limits::axes) {
    unsupported("'{}' has {} axes; the limit is {}", name, value.rank(), limits::axes);
  }
  values_[name] = value;
}

Expr Scope::find(const std::string& name) const {
  if (name.empty()) return {};
  const auto found = values_.find(name);
  if (found == values_.end()) invalid("'{}' is no input, initializer or output of a node", name);
  return found->second;
}

Exprs Scope::find(const std::vector<std::string>& names) const {
  Exprs values;
  for (const std::string& name : names) values.push_back(find(name));
  return values;
}

const TypeDef* Scope::declared_type(const std::string& name, bool hints) const {
  if (const auto found = output_types_.find(name); found != output_types_.end()) return found->second;
  const auto found = hinted_types_.find(name);
  return hints && found != hinted_types_.end() ? found->second : nullptr;
}

void Scope::name_value(Expr value, const std::string& name) const {
  if (!value || !standing_for_.empty()) return;
  std::vector<std::string>& names = value.node->names;
  names.resize(value->types.size());
  if (names[value.index].empty()) names[value.index] = prefix_ + name;
}

Exprs Scope::lower(const GraphDef& definition) {
  for (const ValueDef& output : definition.outputs) output_types_[output.name] = &output.type;
  for (const ValueDef& hint : definition.value_info) hinted_types_[hint.name] = &hint.type;
  for (const Initializer& initializer : definition.initializers) {
    const Expr value = ir::constant(graph_, initializer.tensor);
    bind(initializer.name, value);
    name_value(value, initializer.name);
  }

  Worklist(*this, definition).lower_all();

  Exprs outputs;
  for (const ValueDef& output : definition.outputs) {
    // libonnx's bodies list every output of the operator, and compute those that the node has.
    outputs.push_back(standing_for_.empty() || values_.contains(output.name) ? find(output.name) : Expr{});
  }
  return outputs;
}

Exprs Scope::lower_subgraph(const GraphDef& definition, ir::Graph& graph, const Exprs& inputs,
                            const std::vector<std::string>& capture_names, const Exprs& captures) const {
  if (definition.inputs.size() != inputs.size()) {
    invalid("its graph '{}' must have {} inputs, but has {}", definition.name, inputs.size(), definition.inputs.size());
  }
  Scope inner = nested(graph);
  for (std::size_t i = 0; i < captures.size(); ++i) inner.bind(capture_names[i], captures[i]);
  for (std::size_t i = 0; i < inputs.size(); ++i) inner.bind(definition.inputs[i].name, inputs[i]);
  Exprs outputs = inner.lower(definition);
  if (std::ranges::count(outputs, Expr{}) > 0) invalid("an output of its graph '{}' has no value", definition.name);
  return outputs;
}

void Scope::lower_node(const NodeDef& node) {
  if (import_.nodes_left == 0) refuse_expansion();
  --import_.nodes_left;
  const bool of_the_model = standing_for_.empty();
  const Frame frame(import_, graph_, node, source_of(node));
  if (import_.failures != nullptr && of_the_model) return lower_node_or_note(node);
  try {
    bind_results(node.outputs, dispatch(node));
  } catch (const Error& error) {
    rethrow_within(error, of_the_model ? text("{} (node '{}')", node.qualified_type(), node.label())
                                       : text("in its definition, {}", node.qualified_type()));
  }
}

void Scope::lower_node_or_note(const NodeDef& node) {
  const std::size_t failures_before = import_.failures->size();
  for (const std::string& name : node.reads()) import_.guessing = import_.guessing || guessed_.contains(name);
  try {
    bind_results(node.outputs, dispatch(node));
  } catch (const Error& error) {
    const bool is_fault = error.code() == ErrorCode::internal || error.code() == ErrorCode::out_of_memory;
    // A function that expands without bound is one failure, of its outermost call.
    if (is_fault || (import_.nodes_left == 0 && import_.stack.size() > 1)) throw;
    note_failure(node, error);
  }
  if (import_.guessing || import_.failures->size() > failures_before) {
    guessed_.insert(node.outputs.begin(), node.outputs.end());
  }
}

void Scope::bind_results(const std::vector<std::string>& names, const Exprs& results) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::string& name = names[i];
    if (name.empty()) continue;
    if (i >= results.size() || !results[i]) invalid("it has no value for output {} ('{}')", i, name);
    bind(name, results[i]);
    name_value(results[i], name);
  }
}

Exprs Scope::dispatch(const NodeDef& node) {
  if (import_.stack.size() > limits::nesting) unsupported("functions and subgraphs nest over {} deep", limits::nesting);
  const Exprs inputs = find(node.inputs);
  if (const FunctionDef* function = import_.find_function(node)) return call_function(*function, node, inputs, false);

  // Files with vendors' operators often leave their domain undeclared.
  const auto declared = opsets_.find(node.domain);
  if (declared == opsets_.end() && node.domain.empty()) invalid("the model imports no version of ONNX's operators");
  int opset = declared == opsets_.end() ? 1 : declared->second;
  // Optimisers and graph editors add newer operators, such as LayerNormalization, without raising the opset.
  if (Registry::find(node.domain, node.op_type, opset) == nullptr) {
    opset = std::max(opset, first_opset(node.domain, node.op_type));
  }
  Call call(*this, node, opset, inputs);
  try {
    const auto custom = eval::find_custom(node.domain, node.op_type);
    return custom ? lower_custom(call, *custom) : lower_built_in(call);
  } catch (const Defer& reason) {
    if (reason.need == Defer::Need::type && group_levels_ > 0) throw;
    return defer(call, reason);
  }
}

Exprs Scope::lower_built_in(Call& call) {
  const NodeDef& node = call.node();
  const Operator* entry = Registry::find(node.domain, node.op_type, call.opset());
  const Body body = entry != nullptr ? Body::none : standard_body(node.domain, node.op_type, call.opset());
  if (entry == nullptr && body == Body::none) {
    if (import_.was_built) eval::refuse_missing_custom(node.domain, node.op_type);
    refuse_operator(node, call.opset());
  }
  check_signature(node, call.opset(), call.values());
  if (entry != nullptr) {
    Exprs results = entry->lower(call);
    call.check_attributes_read();
    return results;
  }
  for (std::size_t i = 0; i < call.input_count() && body == Body::depends_on_types; ++i) {
    if (call.has_input(i) && call.value(i).type().kind != ir::Type::Kind::sequence) static_cast<void>(call.input(i));
  }
  return call_function(standard_function(node, call.opset(), call.values()), node, call.values(), true);
}

Exprs Scope::call_function(const FunctionDef& function, const NodeDef& node, const Exprs& inputs, bool standard) {
  const auto same_call = [&](const NodeDef* outer) { return import_.find_function(*outer) == &function; };
  if (std::ranges::count_if(import_.stack, same_call) > 1) invalid("the function calls itself");
  if (inputs.size() > function.body.inputs.size()) {
    invalid("the function takes {} inputs, but the node has {}", function.body.inputs.size(), inputs.size());
  }
  if (!standard && import_.expanded_size(function) > limits::expanded_nodes) refuse_expansion();
  Opsets opsets = function.opsets;
  opsets.insert(opsets_.begin(), opsets_.end());
  Scope inner(import_, graph_, std::move(opsets), group_levels_);
  inner.prefix_ = prefix_ + node.label() + "/";
  // The model's own nodes are in the body of an operator that takes a graph.
  inner.standing_for_ = standard && !node.has_subgraphs() ? graph_.current_sources.front() : standing_for_;
  for (std::size_t i = 0; i < function.body.inputs.size(); ++i) {
    inner.bind(function.body.inputs[i].name, i < inputs.size() ? inputs[i] : Expr{});
  }
  // The caller's declarations say what a Deferred result is.
  GraphDef body = function.instantiate(node);
  for (std::size_t i = 0; i < std::min(node.outputs.size(), body.outputs.size()); ++i) {
    if (const TypeDef* declared = declared_type(node.outputs[i], false)) body.outputs[i].type = *declared;
  }
  Exprs results = inner.lower(body);
  // Outside the function, a result goes by the caller's name for it.
  for (const Expr result : results) {
    if (result && std::cmp_less(result.index, result->names.size())) {
      std::string& name = result.node->names[result.index];
      if (name.starts_with(inner.prefix_)) name.clear();
    }
  }
  return results;
}

void Scope::note_failure(const NodeDef& node, const Error& error) {
  // A node that does not fit a guessed type may well fit the real one.
  if (!import_.guessing || error.code() == ErrorCode::unsupported ||
      dynamic_cast<const NodeFault*>(&error) != nullptr) {
    Problem problem{.node = node.label(),
                    .op_type = node.qualified_type(),
                    .reason = error.what(),
                    .index = static_cast<std::int64_t>(import_.stack.front()->index)};
    for (const NodeDef* outer : std::span(import_.stack).first(import_.stack.size() - 1)) {
      problem.stack.push_back(text("{} ({})", outer->label(), outer->op_type));
    }
    import_.failures->push_back({std::move(problem), error.code()});
  }
  if (import_.nodes_left == 0) import_.nodes_left = import_.model.graph.nodes.size();

  // Stand-ins let the readers be checked: in full where the file declares a type, else as far as a Deferred node is.
  std::vector<ir::Type> types;
  for (const std::string& output : node.outputs) {
    const TypeDef* declared = declared_type(output, true);
    types.push_back(make_type(graph_, declared != nullptr && declared->unsupported.empty() ? *declared : TypeDef{}));
  }
  bind_results(node.outputs, stand_in(graph_, std::move(types)));
}

}  // namespace propfan::onnx
