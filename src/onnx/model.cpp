// The structure of a model: who reads what, the order of nodes, and the arguments of functions.
#include "onnx/model.h"

#include <functional>
#include <queue>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

namespace propfan::onnx {
namespace {

/// Names in the order in which they were first added.
class NameList {
 public:
  void add(const std::string& name) {
    if (!name.empty() && seen_.insert(name).second) names_.push_back(name);
  }
  void add_captures(const NodeDef& node) {
    for (const AttributeDef& attribute : node.attributes) {
      if (const auto* graph = std::get_if<GraphDefPtr>(&attribute.value)) {
        for (const std::string& name : (*graph)->captures) add(name);
      }
    }
  }
  std::vector<std::string> take() { return std::move(names_); }

 private:
  std::unordered_set<std::string> seen_;
  std::vector<std::string> names_;
};

constexpr std::size_t kNoNode = ~std::size_t{0};

/// For each name that the graph defines, the node that does.
std::unordered_map<std::string_view, std::size_t> find_writers(const GraphDef& graph) {
  std::unordered_map<std::string_view, std::size_t> writers;
  const auto define = [&](const std::string& name, std::size_t node) {
    if (!name.empty() && !writers.emplace(name, node).second) {
      fail(ErrorCode::invalid_model, "the tensor '{}' is defined twice", name);
    }
  };
  for (const ValueDef& input : graph.inputs) define(input.name, kNoNode);
  for (const Initializer& initializer : graph.initializers) define(initializer.name, kNoNode);
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string& output : graph.nodes[i].outputs) define(output, i);
  }
  return writers;
}

void bind_references(GraphDef& graph, const std::function<const AttributeDef*(const std::string&)>& argument) {
  for (NodeDef& node : graph.nodes) {
    std::vector<AttributeDef> bound;
    for (AttributeDef& attribute : node.attributes) {
      if (const auto* reference = std::get_if<AttributeDef::Reference>(&attribute.value)) {
        const AttributeDef* given = argument(reference->name);
        if (given == nullptr) continue;
        attribute.value = given->value;
      } else if (auto* subgraph = std::get_if<GraphDefPtr>(&attribute.value)) {
        auto copy = std::make_shared<GraphDef>(**subgraph);
        bind_references(*copy, argument);
        *subgraph = copy;
      }
      bound.push_back(std::move(attribute));
    }
    node.attributes = std::move(bound);
  }
}

}  // namespace

std::string NodeDef::label() const { return name.empty() ? text("#{}", index) : name; }

std::string NodeDef::qualified_type() const { return domain.empty() ? op_type : domain + "." + op_type; }

const AttributeDef* NodeDef::find(std::string_view attribute) const {
  for (const AttributeDef& candidate : attributes) {
    if (candidate.name == attribute) return &candidate;
  }
  return nullptr;
}

bool NodeDef::has_subgraphs() const {
  return std::ranges::any_of(attributes,
                             [](const AttributeDef& item) { return std::holds_alternative<GraphDefPtr>(item.value); });
}

std::vector<std::string> NodeDef::captures() const {
  NameList names;
  names.add_captures(*this);
  return names.take();
}

std::vector<std::string> NodeDef::reads() const {
  NameList names;
  for (const std::string& input : inputs) names.add(input);
  names.add_captures(*this);
  return names.take();
}

std::map<std::string, Tensor> GraphDef::release_defaults(const std::set<std::string>& names) {
  std::map<std::string, Tensor> released;
  for (const ValueDef& input : std::exchange(defaulted, {})) {
    if (!names.contains(input.name)) {
      defaulted.push_back(input);
      continue;
    }
    inputs.push_back(input);
    const auto initializer = std::ranges::find(initializers, input.name, &Initializer::name);
    if (initializer == initializers.end()) continue;  // only the ports were read
    released[input.name] = initializer->tensor;
    initializers.erase(initializer);
  }
  return released;
}

void GraphDef::link() {
  const auto writers = find_writers(*this);
  NameList outside;
  std::vector<std::vector<std::size_t>> readers(nodes.size());
  std::vector<std::size_t> waiting(nodes.size());
  // Taking the earliest ready node keeps a sorted graph as it is.
  std::priority_queue<std::size_t, std::vector<std::size_t>, std::greater<>> ready;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& read : nodes[i].reads()) {
      const auto writer = writers.find(read);
      if (writer == writers.end()) {
        outside.add(read);
      } else if (writer->second != kNoNode) {
        readers[writer->second].push_back(i);
        ++waiting[i];
      }
    }
    if (waiting[i] == 0) ready.push(i);
  }
  for (const ValueDef& output : outputs) {
    if (!writers.contains(output.name)) outside.add(output.name);
  }
  captures = outside.take();

  std::vector<NodeDef> sorted;
  sorted.reserve(nodes.size());
  while (!ready.empty()) {
    const std::size_t next = ready.top();
    ready.pop();
    sorted.push_back(std::move(nodes[next]));
    for (const std::size_t reader : readers[next]) {
      if (--waiting[reader] == 0) ready.push(reader);
    }
  }
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    if (waiting[i] == 0) continue;
    fail(ErrorCode::invalid_model, "the graph has a cycle, so {} (node '{}') can never run", nodes[i].qualified_type(),
         nodes[i].label());
  }
  nodes = std::move(sorted);
}

GraphDef FunctionDef::instantiate(const NodeDef& caller) const {
  GraphDef instance = body;
  bind_references(instance, [&](const std::string& wanted) {
    if (const AttributeDef* given = caller.find(wanted)) return given;
    for (const AttributeDef& fallback : defaults) {
      if (fallback.name == wanted) return &fallback;
    }
    return static_cast<const AttributeDef*>(nullptr);
  });
  return instance;
}

ir::Type make_type(ir::Graph& graph, const TypeDef& declared) {
  ir::Type type{.element = declared.element, .kind = declared.kind, .optional = declared.optional};
  if (type.kind != ir::Type::Kind::tensor) return type;
  // An empty optional has no sizes to give the symbols.
  if (type.optional || type.element == DataType::undefined) {
    type.kind = ir::Type::Kind::unranked;
    return type;
  }
  for (const std::int64_t size : declared.shape) type.shape.push_back(size < 0 ? graph.new_symbol() : Dim(size));
  return type;
}

TypeDef declare_type(const ir::Type& type) {
  TypeDef declared{.kind = type.kind, .element = type.element, .optional = type.optional};
  for (const Dim& size : type.shape) declared.shape.push_back(size.is_constant() ? size.constant() : -1);
  declared.dim_names.resize(declared.shape.size());
  return declared;
}

}  // namespace propfan::onnx
