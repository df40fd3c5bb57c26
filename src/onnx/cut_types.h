// What a model shows about the types of the tensors that follow from a node which could not be lowered.
#pragma once

#include "onnx/scope.h"

namespace propfan::onnx {

/// Joins the tensors that must have one element type, through subgraphs and local functions too.
class CutTypes {
 public:
  /// `scope` has lowered the main graph.
  explicit CutTypes(const Scope& scope);

  /// These take the name of a tensor of the main graph. Undefined if nothing shows it.
  [[nodiscard]] DataType element(const std::string& name);
  /// Failing that, float32 or else a type that its readers take.
  [[nodiscard]] DataType guess(const std::string& name);
  /// Whether a node takes it, or gives it, where only a sequence will do.
  [[nodiscard]] bool is_sequence(const std::string& name) const;

 private:
  struct Variable {
    std::size_t parent = 0;
    DataType element = DataType::undefined;
    DataType guess = DataType::undefined;
    bool is_index = false;  // then int64 is likely
    bool is_sequence = false;
  };
  using Names = std::unordered_map<std::string, std::size_t>;

  std::size_t variable(Names& names, const std::string& name);
  std::size_t root(std::size_t variable);
  void fix(std::size_t variable, DataType element);
  void tie(std::size_t a, std::size_t b);
  void visit(const GraphDef& graph, const Opsets& opsets, Names& names, std::size_t depth);
  void visit_operator(const NodeDef& node, int opset, Names& names);
  void visit_body(const NodeDef& node, const GraphDef& body, const Opsets& opsets, Names& names, std::size_t depth);

  const Import& import_;
  std::size_t nodes_left_;
  std::vector<Variable> variables_;
  std::vector<std::pair<std::size_t, std::size_t>> flows_;  // a value and its next name, in the order of the nodes
  Names main_;
};

}  // namespace propfan::onnx
