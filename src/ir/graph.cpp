// Adding nodes to a graph, and dropping those that nothing needs.
#include "ir/graph.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "core/dim_walk.h"
#include "core/hash.h"
#include "core/limits.h"
#include "ir/scalar_ops.h"
#include "ir/shape_rules.h"

namespace propfan::ir {
namespace {

std::uint64_t hash_of(Op op, const Exprs& inputs, const Attributes& attributes) {
  std::uint64_t hash = hash_combine(attributes.hash(), static_cast<std::uint64_t>(op));
  for (const Expr& input : inputs) {
    hash = hash_combine(hash, reinterpret_cast<std::uintptr_t>(input.node) + static_cast<std::uint64_t>(input.index));
  }
  return hash;
}

void find_symbols(const Node& node, SymbolFinder& finder) {
  const auto search = [&](const Dims& dims) {
    for (const Dim& dim : dims) finder.search(dim);
  };
  for (const auto& item : node.attributes.items()) {
    if (const auto* dims = std::get_if<Dims>(&item.second)) search(*dims);
  }
  for (const Type& type : node.types) search(type.shape);
  for (const Expr& input : node.inputs) {
    if (input) search(input.shape());
  }
  if (!has_inline_body(node.op)) return;
  for (const Node* inner : node.graphs.at(0)->nodes()) find_symbols(*inner, finder);
}

void check_size(const Dims& shape) {
  std::int64_t room = limits::elements;
  for (const Dim& size : shape) {
    room /= std::max<std::int64_t>(size.lower(), 1);
    if (room > 0 && size.lower() <= limits::axis_size) continue;
    fail(ErrorCode::unsupported, "the shape {} is too large; the limits are 2^48 on an axis and 2^56 in all",
         to_string(shape));
  }
}

}  // namespace

Graph& Expr::graph() const { return *node->graph; }

const Type& Expr::type() const {
  if (node == nullptr) fail(ErrorCode::invalid_model, "a required input is missing");
  return node->types[static_cast<std::size_t>(index)];
}

const Dim& Expr::dim(std::int64_t axis) const {
  if (axis < -rank() || axis >= rank()) {
    fail(ErrorCode::invalid_model, "axis {} is out of range for the shape {}", axis, to_string(shape()));
  }
  return shape()[static_cast<std::size_t>(axis < 0 ? axis + rank() : axis)];
}

bool Expr::is(Op op) const { return node != nullptr && node->op == op; }
bool Expr::is(Scalar op) const { return is(Op::Map) && node->scalar == op; }

Expr Node::result(int index) const { return {graph->nodes()[static_cast<std::size_t>(id)], index}; }

Exprs Node::results() const {
  Exprs all;
  for (int index = 0; index < std::ssize(types); ++index) all.push_back(result(index));
  return all;
}

struct Graph::Storage {
  std::vector<std::unique_ptr<Node>> nodes;
  std::unordered_multimap<std::uint64_t, Node*> by_content;
  std::unordered_set<Dim, DimHash> conditions;
};

Graph::Graph() : storage_(std::make_unique<Storage>()) {}
Graph::~Graph() = default;

Node& Graph::append(Op op, Exprs inputs, Attributes attributes, std::vector<Type> types) {
  for (const Expr& input : inputs) PROPFAN_ASSERT(!input || input->graph == this);
  for (const Type& type : types) check_size(type.shape);
  Node& node = *storage_->nodes.emplace_back(std::make_unique<Node>());
  node.graph = this;
  node.id = static_cast<int>(nodes_.size());
  node.op = op;
  node.inputs = std::move(inputs);
  node.attributes = std::move(attributes);
  node.types = std::move(types);
  node.names.resize(node.types.size());
  if (op != Op::Constant && op != Op::Input) node.sources = current_sources;
  nodes_.push_back(&node);
  return node;
}

Node& Graph::add(Op op, Exprs inputs, Attributes attributes, std::vector<Type> inferred) {
  while (!inputs.empty() && !inputs.back()) inputs.pop_back();
  const std::uint64_t hash = hash_of(op, inputs, attributes);
  for (auto [match, end] = storage_->by_content.equal_range(hash); match != end; ++match) {
    Node& node = *match->second;
    if (node.op == op && node.inputs == inputs && node.attributes == attributes) return node;
  }
  if (inferred.empty()) inferred = infer_types(*this, op, inputs, attributes);
  Node& node = append(op, std::move(inputs), std::move(attributes), std::move(inferred));
  if (op == Op::Map) node.scalar = find_scalar(node.attributes.text("op")).value_or(Scalar{});
  storage_->by_content.emplace(hash, &node);
  return node;
}

void Graph::define_symbols(Node& node, const Dims& dims) {
  for (const Dim& dim : dims) {
    if (!dim.is_symbol() || definer(dim.symbol_number()) != nullptr) continue;
    reserve_symbols(dim.symbol_number() + 1);
    definers_[static_cast<std::size_t>(dim.symbol_number())] = &node;
    node.symbols.push_back(dim.symbol_number());
  }
}

Node& Graph::add_typed(Op op, Exprs inputs, Attributes attributes, std::vector<Type> types,
                       std::vector<GraphPtr> graphs) {
  PROPFAN_ASSERT(is_dynamic(op) || has_inline_body(op));
  Node& node = append(op, std::move(inputs), std::move(attributes), std::move(types));
  node.graphs = std::move(graphs);
  if (op == Op::ReadDims) define_symbols(node, node.attributes.dims("symbols"));
  if (has_inline_body(op)) return node;
  for (const Type& type : node.types) define_symbols(node, type.shape);
  return node;
}

Expr Graph::add_input(std::string name, Type type, std::vector<std::string> dim_names) {
  Node& node = append(Op::Input, {}, Attributes().set_int("index", std::ssize(inputs_)), {std::move(type)});
  node.names[0] = name;
  define_symbols(node, node.type().shape);
  inputs_.push_back({std::move(name), node.result(), std::move(dim_names)});
  return node.result();
}

void Graph::add_output(std::string name, Expr value, std::vector<std::string> dim_names) {
  PROPFAN_ASSERT(value && value->graph == this);
  outputs_.push_back({std::move(name), value, std::move(dim_names)});
}

Dim Graph::new_symbol(bool may_be_negative) {
  definers_.push_back(nullptr);
  return Dim::symbol(symbol_count() - 1, may_be_negative);
}

void Graph::reserve_symbols(int count) {
  if (count > symbol_count()) definers_.resize(static_cast<std::size_t>(count));
}

const Node* Graph::definer(int symbol) const {
  return symbol < symbol_count() ? definers_[static_cast<std::size_t>(symbol)] : nullptr;
}

void Graph::require(const Dim& condition, std::string_view message, Dims arguments) {
  if (condition.lower() > 0) return;
  require({condition, std::string(message), std::move(arguments), current_sources.empty() ? "" : current_sources[0]});
}

void Graph::require(Requirement requirement) {
  const Dim& condition = requirement.condition;
  if (condition == 0) throw Error(ErrorCode::invalid_model, requirement.explain({}));
  if (condition.is_constant() || condition.lower() > 0) return;
  if (storage_->conditions.insert(condition).second) requirements_.push_back(std::move(requirement));
}

std::vector<bool> Graph::live_nodes() const {
  std::vector<bool> live(nodes_.size());
  const auto keep = [&](const Node* node) {
    if (node != nullptr) live[static_cast<std::size_t>(node->id)] = true;
  };
  for (const Port& port : inputs_) keep(port.value.node);
  for (const Port& port : outputs_) keep(port.value.node);
  const bool has_late_symbols =
      std::ranges::any_of(definers_, [](const Node* node) { return node != nullptr && node->op != Op::Input; });
  SymbolFinder finder([&](int symbol) { keep(definer(symbol)); });
  if (has_late_symbols) {
    for (const Requirement& requirement : requirements_) {
      finder.search(requirement.condition);
      for (const Dim& argument : requirement.arguments) finder.search(argument);
    }
  }
  for (std::size_t id = nodes_.size(); id-- > 0;) {
    if (!live[id]) continue;
    for (const Expr& input : nodes_[id]->inputs) keep(input.node);
    if (has_late_symbols) find_symbols(*nodes_[id], finder);
  }
  return live;
}

void Graph::prune() {
  const std::vector<bool> live = live_nodes();
  const auto is_dead = [&](const Node* node) { return !live[static_cast<std::size_t>(node->id)]; };
  std::erase_if(storage_->by_content, [&](const auto& entry) { return is_dead(entry.second); });
  for (const Node*& node : definers_) {
    if (node != nullptr && is_dead(node)) node = nullptr;
  }
  std::erase_if(nodes_, is_dead);
  std::erase_if(storage_->nodes, [&](const auto& node) { return is_dead(node.get()); });
  for (std::size_t id = 0; id < nodes_.size(); ++id) nodes_[id]->id = static_cast<int>(id);
}

std::vector<int> symbols_used(const Node& node) {
  std::vector<int> symbols;
  SymbolFinder finder([&](int symbol) { symbols.push_back(symbol); });
  find_symbols(node, finder);
  return symbols;
}

Uses::Uses(const Graph& graph) : readers_(graph.nodes().size()), is_output_(graph.nodes().size()) {
  for (const Node* node : graph.nodes()) {
    for (const Expr& input : node->inputs) {
      if (input) readers_[static_cast<std::size_t>(input->id)].push_back(node);
    }
  }
  for (const Port& port : graph.outputs()) is_output_[static_cast<std::size_t>(port.value->id)] = true;
}

bool Uses::has_one_reader(Expr value) const {
  const std::vector<const Node*>& all = readers(*value.node);
  return !is_output(*value.node) && !all.empty() && all.front() == all.back();
}

}  // namespace propfan::ir
