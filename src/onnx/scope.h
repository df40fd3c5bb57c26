// The importer: lowers the nodes of a graph, a subgraph or a function's body, and keeps what their names stand for.
#pragma once

#include <map>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "onnx/lowering.h"
#include "onnx/model.h"
#include "propfan/capability.h"

namespace propfan::onnx {

struct Failure {
  Problem problem;
  ErrorCode code = ErrorCode::unsupported;
};

/// What all scopes of one model share.
struct Import {
  explicit Import(const ModelDef& source);

  [[nodiscard]] const FunctionDef* find_function(const NodeDef& node) const;
  /// The nodes of a function and of all that it calls, so that too many are refused before any is lowered.
  std::size_t expanded_size(const FunctionDef& function, std::size_t depth = 0);
  /// A new number on each call, spread over 63 bits so that the streams of Deferred nodes can derive their own.
  std::int64_t next_stream();

  const ModelDef& model;
  /// If set, a node that fails is noted here and the import goes on; the graph is then not fit to run.
  std::vector<Failure>* failures = nullptr;
  /// Whether the node being lowered depends on one that failed, so that the types of its inputs are only guesses.
  bool guessing = false;
  /// Whether the model is the fragment of a Deferred node, which a build has checked.
  bool was_built = false;
  std::int64_t stream = 0;
  std::vector<const NodeDef*> stack;  // the nodes being lowered, outermost first
  std::size_t nodes_left = 0;         // bounds the expansion of functions

 private:
  std::map<std::tuple<std::string, std::string, std::string>, const FunctionDef*> functions_;
  std::map<const FunctionDef*, std::size_t> sizes_;
};

class Scope {
 public:
  /// A node that lacks a type or rank is deferred together with all that depends on it, so that they are optimised as
  /// one graph. Such groups nest when they run, at most `group_levels` deep; below that each node is deferred alone.
  Scope(Import& import, ir::Graph& graph, Opsets opsets, int group_levels = kMostGroupLevels);
  static constexpr int kMostGroupLevels = 32;

  [[nodiscard]] Import& import() const { return import_; }
  [[nodiscard]] ir::Graph& graph() const { return graph_; }
  [[nodiscard]] const Opsets& opsets() const { return opsets_; }

  [[nodiscard]] int group_levels() const { return group_levels_; }
  /// The name by which messages and layers know a node of this scope.
  [[nodiscard]] std::string source_of(const NodeDef& node) const;

  /// A null value is a function's input that the caller left out.
  void bind(const std::string& name, Expr value);
  [[nodiscard]] Expr find(const std::string& name) const;
  [[nodiscard]] Exprs find(const std::vector<std::string>& names) const;

  /// Lowers the initializers and nodes, and returns the outputs. The inputs and captures must be bound.
  Exprs lower(const GraphDef& definition);
  /// Lowers a subgraph of one of this scope's nodes into `graph`, which may be this scope's own. `captures` are the
  /// values, in `graph`, of `capture_names`.
  Exprs lower_subgraph(const GraphDef& definition, ir::Graph& graph, const Exprs& inputs,
                       const std::vector<std::string>& capture_names, const Exprs& captures) const;

  /// The type that the graph being lowered declares for one of its outputs, or with `hints` any tensor; else null.
  [[nodiscard]] const TypeDef* declared_type(const std::string& name, bool hints) const;

 private:
  friend class Worklist;

  /// One for a subgraph, with the same names for its nodes.
  [[nodiscard]] Scope nested(ir::Graph& graph) const;
  void lower_node(const NodeDef& node);
  void lower_node_or_note(const NodeDef& node);
  void bind_results(const std::vector<std::string>& names, const Exprs& results);
  Exprs dispatch(const NodeDef& node);
  Exprs lower_built_in(Call& call);
  Exprs call_function(const FunctionDef& function, const NodeDef& node, const Exprs& inputs, bool standard);
  void note_failure(const NodeDef& node, const Error& error);
  void name_value(Expr value, const std::string& name) const;

  Import& import_;
  ir::Graph& graph_;
  Opsets opsets_;
  int group_levels_;
  std::unordered_map<std::string, Expr> values_;
  std::unordered_map<std::string, const TypeDef*> output_types_;
  std::unordered_map<std::string, const TypeDef*> hinted_types_;
  std::unordered_set<std::string> guessed_;  // the tensors that depend on a node that failed
  std::string prefix_;                       // before the names of nodes and tensors: "call/" within a local function
  std::string standing_for_;  // within one of libonnx's bodies: the model's node that all of it stands for
};

/// Lowers the main graph into `scope`'s graph, with its inputs and outputs.
void lower_model(Scope& scope);

}  // namespace propfan::onnx
