// A merged decoder is one If, whose condition is an input. A step needs only the branch that reads the caches.
#include <algorithm>
#include <map>

#include "core/dim_walk.h"
#include "core/types.h"
#include "ir/build.h"
#include "passes/match.h"
#include "passes/state/settle_sizes.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// The index of the input that a node's first operand is, if that is one whole number.
std::optional<int> controlling_input(const Node& node) {
  if (node.op != Op::If && node.op != Op::ReadDims) return std::nullopt;
  const Expr x = without_reshapes(node.input(0));
  if (!x.is(Op::Input) || !x.type().is_tensor() || product(x.shape()) != 1) return std::nullopt;
  if (!is_integer(x.element()) && x.element() != DataType::boolean) return std::nullopt;
  return static_cast<int>(x->attributes.integer("index"));
}

/// Copies one graph, the model's or a branch, into the result.
class Inliner {
 public:
  Inliner(const StepRequest& request, Graph& result, Dims& guards)
      : request_(request), result_(result), guards_(guards) {}

  /// A branch has `operands` for its inputs.
  Exprs copy(const Graph& graph, const Exprs* operands) {
    is_branch_ = operands != nullptr;
    values_.resize(graph.nodes().size());
    for (std::size_t i = 0; is_branch_ && i < graph.inputs().size(); ++i) {
      const Expr input = graph.inputs()[i].value;
      bind(*input.node, {operands->at(i)});
    }
    for (const Node* node : graph.nodes()) {
      result_.current_sources = node->sources;
      if (!is_branch_ || node->op != Op::Input) copy_node(*node);
    }
    for (Requirement requirement : graph.requirements()) {
      requirement.condition = rename_(requirement.condition);
      requirement.arguments = renamed(requirement.arguments);
      result_.require(std::move(requirement));
    }
    Exprs outputs;
    for (const Port& port : graph.outputs()) outputs.push_back(value(port.value));
    return outputs;
  }

 private:
  [[nodiscard]] Expr value(Expr old) const { return old ? values_[old->id].at(old.index) : old; }

  Dims renamed(Dims dims) {
    std::ranges::transform(dims, dims.begin(), std::ref(rename_));
    return dims;
  }

  /// The symbols that `old` defines are the sizes of its new values.
  void bind(const Node& old, Exprs values) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!old.types[i].is_tensor() || !values[i].type().is_tensor()) {
        fail(ErrorCode::unsupported, "{} has a value that is no tensor of known rank", describe(old));
      }
      for (int axis = 0; axis < values[i].rank(); ++axis) {
        const Dim& size = old.types[i].shape.at(axis);
        if (size.is_symbol() && std::ranges::count(old.symbols, size.symbol_number()) != 0) {
          symbols_.try_emplace(size.symbol_number(), values[i].dim(axis));
        }
      }
    }
    values_[old.id] = std::move(values);
  }

  [[nodiscard]] std::optional<Dim> control_of(const Node& node) const {
    const std::optional<int> input = is_branch_ ? std::nullopt : controlling_input(node);
    if (!input) return std::nullopt;
    return Dim::symbol(std::ranges::find(request_.controls, *input, &Control::input)->symbol);
  }

  void take_branch(const Node& node, const Exprs& inputs) {
    std::optional<Dim> condition = control_of(node);
    if (const std::optional<Dims> known = known_values(inputs[0])) condition = known->at(0);
    if (!condition) fail(ErrorCode::unsupported, "data decides {}", describe(node));
    const bool holds = condition->evaluate(request_.sizes) != 0;
    guards_.push_back(holds ? *condition : equal(*condition, 0));
    const Exprs operands(inputs.begin() + 1, inputs.end());
    bind(node, Inliner(request_, result_, guards_).copy(*node.graphs.at(holds ? 0 : 1), &operands));
  }

  void read_sizes(const Node& node, const Exprs& inputs) {
    const std::optional<Dim> control = control_of(node);
    const Dims& symbols = node.attributes.dims("symbols");
    const Dims sizes = control ? Dims{*control} : read_dims(inputs[0]);
    for (std::size_t i = 0; i < sizes.size(); ++i) symbols_.emplace(symbols[i].symbol_number(), sizes[i]);
  }

  void copy_node(const Node& node) {
    Exprs inputs;
    for (const Expr input : node.inputs) inputs.push_back(value(input));
    if (node.op == Op::If) return take_branch(node, inputs);
    if (node.op == Op::ReadDims) return read_sizes(node, inputs);
    if (is_dynamic(node.op)) fail(ErrorCode::unsupported, "{} needs the host", describe(node));
    Exprs& results = values_[node.id];
    if (node.op == Op::Input) {
      const Port& port = node.graph->inputs().at(node.attributes.integer("index"));
      results = {result_.add_input(port.name, node.type(), port.dim_names)};
      return;
    }
    Attributes attributes = node.attributes;
    for (const auto& [name, attribute] : node.attributes.items()) {
      if (const auto* dims = std::get_if<Dims>(&attribute)) attributes.set_dims(name, renamed(*dims));
    }
    results = node.types.size() == 1 ? Exprs{emit(result_, node.op, inputs, attributes)}
                                     : result_.add(node.op, inputs, attributes).results();
    for (std::size_t i = 0; i < results.size(); ++i) {
      std::string& name = results[i].node->names[results[i].index];
      if (name.empty()) name = node.names[i];
    }
  }

  const StepRequest& request_;
  Graph& result_;
  Dims& guards_;
  bool is_branch_ = false;
  std::vector<Exprs> values_;  // by old node
  std::map<int, Dim> symbols_;
  DimRewriter rename_{[this](const Dim& atom) {
    const auto found = atom.is_symbol() ? symbols_.find(atom.symbol_number()) : symbols_.end();
    return found != symbols_.end() ? found->second : atom;
  }};
};

}  // namespace

std::vector<Control> find_controls(const Graph& graph) {
  std::vector<Control> controls;
  for (const Node* node : graph.nodes()) {
    const std::optional<int> input = controlling_input(*node);
    if (!input || std::ranges::count(controls, *input, &Control::input) != 0) continue;
    controls.push_back({*input, graph.symbol_count() + static_cast<int>(controls.size())});
  }
  return controls;
}

GraphPtr take_branches(const StepRequest& request, Dims& guards) {
  const auto graph = std::make_shared<Graph>();
  // The capacity comes next, and then what a ReadDims in a branch defines.
  graph->reserve_symbols(static_cast<int>(request.sizes.size()) + 1);
  const Exprs outputs = Inliner(request, *graph, guards).copy(request.portable, nullptr);
  for (std::size_t i = 0; i < outputs.size(); ++i) graph->add_output(request.portable.outputs()[i].name, outputs[i]);
  graph->prune();
  return graph;
}

}  // namespace propfan::passes
