// Makes a model of each run of supported or unsupported nodes, with every tensor that crosses a cut as a port.
#include "onnx/partition.h"

#include <algorithm>
#include <set>

#include "core/log.h"
#include "onnx/cut_types.h"

namespace propfan::onnx {
namespace {

using Kind = ir::Type::Kind;
using Names = std::unordered_set<std::string>;

bool is_stated(const TypeDef& type) { return type.element != DataType::undefined || !type.unsupported.empty(); }

class Cutter {
 public:
  explicit Cutter(const Scope& scope)
      : scope_(scope), model_(scope.import().model), graph_(model_.graph), cut_types_(scope) {
    for (const Initializer& initializer : graph_.initializers) initializers_[initializer.name] = &initializer;
    for (std::size_t place = 0; place < graph_.nodes.size(); ++place) {
      for (const std::string& name : graph_.nodes[place].reads()) readers_[name].push_back(place);
    }
    for (const auto* ports : {&graph_.inputs, &graph_.outputs}) {
      for (const ValueDef& port : *ports) {
        if (is_stated(port.type)) types_[port.name] = port.type;
      }
    }
    for (const ValueDef& output : graph_.outputs) outputs_.insert(output.name);
  }

  /// The model of the nodes [first, last), in the order in which they run.
  ModelDef cut(std::size_t first, std::size_t last) {
    ModelDef piece{.ir_version = model_.ir_version, .graph = {.name = graph_.name}, .opsets = model_.opsets};
    GraphDef& graph = piece.graph;
    Names defined;
    const auto provide = [&](const std::string& name) {
      if (!defined.insert(name).second) return;
      if (const auto found = initializers_.find(name); found != initializers_.end()) {
        graph.initializers.push_back(*found->second);
      } else {
        graph.inputs.push_back(port(name));
      }
    };
    for (const NodeDef& node : std::span(graph_.nodes).subspan(first, last - first)) {
      std::ranges::for_each(node.reads(), provide);
      for (const std::string& name : node.outputs) {
        defined.insert(name);
        if (is_needed_from(name, last)) graph.outputs.push_back(port(name));
      }
      graph.nodes.push_back(node);
    }
    if (last == graph_.nodes.size()) {
      for (const ValueDef& output : graph_.outputs) {
        const bool is_input = std::ranges::count(graph_.inputs, output.name, &ValueDef::name) > 0;
        if (!is_input && !initializers_.contains(output.name)) continue;
        provide(output.name);
        graph.outputs.push_back(port(output.name));
      }
    }
    // A model needs an output even if nothing reads it.
    for (const std::string& name : graph.nodes.back().outputs) {
      if (graph.outputs.empty() && !name.empty()) graph.outputs.push_back(port(name));
    }
    add_functions(graph, piece.functions);
    return piece;
  }

 private:
  [[nodiscard]] bool is_needed_from(const std::string& name, std::size_t place) const {
    const auto readers = readers_.find(name);
    return outputs_.contains(name) || (readers != readers_.end() && readers->second.back() >= place);
  }

  ValueDef port(const std::string& name) {
    if (!types_.contains(name)) types_[name] = infer_type(name);
    return {name, types_[name]};
  }

  TypeDef infer_type(const std::string& name) {
    TypeDef type = declare_type(scope_.find(name).type());
    const TypeDef* declared = scope_.declared_type(name, true);
    if (type.kind != Kind::tensor && declared != nullptr && is_stated(*declared)) return *declared;
    if (type.kind == Kind::unknown) type.kind = cut_types_.is_sequence(name) ? Kind::sequence : Kind::unranked;
    if (type.element == DataType::undefined) type.element = cut_types_.element(name);
    if (type.element == DataType::undefined) {
      type.element = cut_types_.guess(name);
      log_at(Severity::warning, "nothing shows the type of '{}', so the pieces declare it as {}", name, type.element);
    }
    return type;
  }

  /// Adds those that the graph calls, at any depth.
  void add_functions(const GraphDef& graph, std::vector<FunctionDef>& functions) const {
    std::set<const FunctionDef*> called;
    for (std::vector<const GraphDef*> pending = {&graph}; !pending.empty();) {
      const GraphDef* next = pending.back();
      pending.pop_back();
      for (const NodeDef& node : next->nodes) {
        const FunctionDef* function = scope_.import().find_function(node);
        if (function != nullptr && called.insert(function).second) pending.push_back(&function->body);
        for (const AttributeDef& attribute : node.attributes) {
          if (const auto* subgraph = std::get_if<GraphDefPtr>(&attribute.value)) pending.push_back(subgraph->get());
        }
      }
    }
    for (const FunctionDef* function : called) functions.push_back(*function);
  }

  const Scope& scope_;
  const ModelDef& model_;
  const GraphDef& graph_;
  CutTypes cut_types_;
  std::unordered_map<std::string, const Initializer*> initializers_;
  std::unordered_map<std::string, std::vector<std::size_t>> readers_;  // ascending places in graph_.nodes
  std::unordered_map<std::string, TypeDef> types_;
  Names outputs_;
};

/// A node that reads a type which Propfan lacks cannot be in a piece that it builds.
void exclude_foreign_types(const Scope& scope, std::vector<bool>& supported) {
  const GraphDef& graph = scope.import().model.graph;
  Names foreign;
  for (const auto* values : {&graph.inputs, &graph.outputs, &graph.value_info}) {
    for (const ValueDef& value : *values) {
      if (!value.type.unsupported.empty()) foreign.insert(value.name);
    }
  }
  const auto is_foreign = [&](const std::string& name) { return foreign.contains(name); };
  for (const NodeDef& node : graph.nodes) {
    if (foreign.empty() || !supported[node.index] || std::ranges::none_of(node.reads(), is_foreign)) continue;
    supported[node.index] = false;
    for (const std::string& name : node.outputs) {
      if (!name.empty() && scope.find(name).element() == DataType::undefined) foreign.insert(name);
    }
  }
}

}  // namespace

std::vector<Piece> partition(const Scope& scope, const std::vector<Problem>& problems) {
  const std::vector<NodeDef>& nodes = scope.import().model.graph.nodes;
  std::vector<bool> supported(nodes.size(), true);
  for (const Problem& problem : problems) {
    if (problem.index >= 0) supported[problem.index] = false;
  }
  exclude_foreign_types(scope, supported);
  Cutter cutter(scope);
  std::vector<Piece> pieces;
  for (std::size_t first = 0, last = 0; first < nodes.size(); first = last) {
    Piece piece{.supported = supported[nodes[first].index], .first_node = std::ssize(nodes)};
    for (; last < nodes.size() && supported[nodes[last].index] == piece.supported; ++last) {
      piece.first_node = std::min(piece.first_node, static_cast<std::int64_t>(nodes[last].index));
      piece.last_node = std::max(piece.last_node, static_cast<std::int64_t>(nodes[last].index));
    }
    const std::string file = write_model(cutter.cut(first, last));
    const auto bytes = std::as_bytes(std::span(file));
    piece.model.assign(bytes.begin(), bytes.end());
    pieces.push_back(std::move(piece));
  }
  return pieces;
}

}  // namespace propfan::onnx
