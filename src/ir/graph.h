// The graph: typed nodes in an order in which they can run. Nodes are added and never changed; a pass makes a new
// graph.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "core/dim.h"
#include "core/error.h"
#include "ir/attributes.h"
#include "ir/ops.h"

namespace propfan::ir {

enum class Scalar : std::uint8_t;
class Graph;
struct Node;
using GraphPtr = std::shared_ptr<Graph>;

struct Type {
  enum class Kind : std::uint8_t {
    tensor,    // of known element type and rank: the only kind that nodes other than the dynamic ones take
    unranked,  // a tensor whose rank, and perhaps element type, shows only at run time
    sequence,
    unknown,
  };
  DataType element = DataType::undefined;
  Dims shape = {};
  Kind kind = Kind::tensor;
  bool optional = false;  // may be empty at run time

  [[nodiscard]] bool is_tensor() const { return kind == Kind::tensor && !optional; }
  friend bool operator==(const Type&, const Type&) = default;
};

/// One result of a node, or null.
struct Expr {
  Node* node = nullptr;
  int index = 0;

  explicit operator bool() const { return node != nullptr; }
  const Node* operator->() const { return node; }
  [[nodiscard]] Graph& graph() const;
  [[nodiscard]] const Type& type() const;
  [[nodiscard]] DataType element() const { return type().element; }
  [[nodiscard]] const Dims& shape() const { return type().shape; }
  [[nodiscard]] int rank() const { return static_cast<int>(shape().size()); }
  /// A negative axis counts from the end.
  [[nodiscard]] const Dim& dim(std::int64_t axis) const;
  [[nodiscard]] bool is(Op op) const;
  /// Whether it is a Map of that operation.
  [[nodiscard]] bool is(Scalar op) const;

  friend bool operator==(const Expr&, const Expr&) = default;
};

using Exprs = std::vector<Expr>;

struct Node {
  Graph* graph = nullptr;
  int id = 0;  // its place in Graph::nodes()
  Op op = Op::Input;
  Scalar scalar = {};  // of a Map: its attribute "op"
  Exprs inputs;
  Attributes attributes;
  std::vector<Type> types;
  std::vector<GraphPtr> graphs;
  /// The symbols that get their values when this node runs: from the data for ReadDims, else from the sizes of the
  /// results in whose types they stand alone.
  std::vector<int> symbols;

  // Provenance.
  std::vector<std::string> sources;  // the ONNX nodes that it stands for
  std::vector<std::string> names;    // per result: the ONNX tensor that it is, or empty

  /// Null if there is no such input.
  [[nodiscard]] Expr input(std::size_t index) const { return index < inputs.size() ? inputs[index] : Expr{}; }
  [[nodiscard]] Expr result(int index = 0) const;
  [[nodiscard]] Exprs results() const;
  [[nodiscard]] const Type& type() const { return types.at(0); }
};

/// A condition on sizes that the model needs. It is checked as soon as its symbols have values.
struct Requirement {
  Dim condition;
  std::string message;  // each "{}" stands for the next of `arguments`
  Dims arguments;
  std::string source;  // the ONNX node that needs it

  [[nodiscard]] std::string explain(SymbolValues values) const;
};

struct Port {
  std::string name;
  Expr value;
  std::vector<std::string> dim_names = {};  // the model's dim_param for each axis, or none: only ever hints
};

class Graph {
 public:
  Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  /// Adds a node exactly as given, or returns an equal one. Infers its types, and throws ErrorCode::invalid_model if
  /// the operands do not fit. The functions of ir/build.h also simplify, so prefer them. A caller that has
  /// inferred the types already passes them on.
  Node& add(Op op, Exprs inputs, Attributes attributes = {}, std::vector<Type> inferred = {});
  /// Adds a node with stated types. A dynamic one defines the symbols that stand alone in `types` and that no node
  /// defines yet; ReadDims defines those in its attribute "symbols".
  Node& add_typed(Op op, Exprs inputs, Attributes attributes, std::vector<Type> types,
                  std::vector<GraphPtr> graphs = {});
  /// The input defines the symbols that stand alone in its type and are not defined yet.
  Expr add_input(std::string name, Type type, std::vector<std::string> dim_names = {});
  void add_output(std::string name, Expr value, std::vector<std::string> dim_names = {});

  Dim new_symbol(bool may_be_negative = false);
  /// Symbols are numbered from 0. Each subgraph has its own, except an inline body.
  [[nodiscard]] int symbol_count() const { return static_cast<int>(definers_.size()); }
  void reserve_symbols(int count);
  /// The node that gives a symbol its value; null if none does.
  [[nodiscard]] const Node* definer(int symbol) const;

  /// Throws ErrorCode::invalid_model at once if the condition is the constant 0.
  void require(const Dim& condition, std::string_view message, Dims arguments = {});
  void require(Requirement requirement);

  /// Drops the nodes that nothing needs, and numbers the rest anew. Inputs stay. Exprs of dropped nodes dangle.
  void prune();
  /// By node id: whether an output, a requirement or a live node's symbols need it.
  [[nodiscard]] std::vector<bool> live_nodes() const;

  [[nodiscard]] const std::vector<Node*>& nodes() const { return nodes_; }
  [[nodiscard]] const std::vector<Port>& inputs() const { return inputs_; }
  [[nodiscard]] const std::vector<Port>& outputs() const { return outputs_; }
  [[nodiscard]] const std::vector<Requirement>& requirements() const { return requirements_; }

  /// The provenance that new nodes and requirements get.
  std::vector<std::string> current_sources;

 private:
  struct Storage;
  Node& append(Op op, Exprs inputs, Attributes attributes, std::vector<Type> types);
  void define_symbols(Node& node, const Dims& dims);

  std::unique_ptr<Storage> storage_;
  std::vector<Node*> nodes_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::vector<Requirement> requirements_;
  std::vector<const Node*> definers_;
};

/// The symbols in a node's attributes and in the types of its inputs and results.
std::vector<int> symbols_used(const Node& node);

/// Who reads each node's results.
class Uses {
 public:
  explicit Uses(const Graph& graph);
  /// A node that reads it twice is listed twice.
  [[nodiscard]] const std::vector<const Node*>& readers(const Node& node) const { return readers_[node.id]; }
  [[nodiscard]] bool is_output(const Node& node) const { return is_output_[node.id]; }
  /// Whether one node reads it, and it is no graph output.
  [[nodiscard]] bool has_one_reader(Expr value) const;

 private:
  std::vector<std::vector<const Node*>> readers_;
  std::vector<bool> is_output_;
};

std::string to_string(const Type& type);
/// One line, such as `%7 = Map(%3, %6) op=add : float32[s0, 768]`. It holds no text from the model's names.
std::string to_string(const Node& node);
std::string to_string(const Graph& graph);
/// "Conv (node 'conv1')", for messages.
std::string describe(const Node& node);

}  // namespace propfan::ir
