// Rewriting the main graph of a model node by node, with the types and constants that the importer finds.
#pragma once

#include <set>

#include "onnx/scope.h"

namespace propfan::onnx {

class Editor {
 public:
  /// The new graph starts with no nodes.
  explicit Editor(ModelDef model);

  [[nodiscard]] const ModelDef& original() const { return original_; }
  /// The node of the original that makes a tensor; null for an input or an initializer.
  [[nodiscard]] const NodeDef* producer(const std::string& tensor) const;
  /// Undefined where the importer cannot tell.
  [[nodiscard]] DataType element_type(const std::string& tensor) const;
  [[nodiscard]] std::optional<Tensor> constant(const std::string& tensor) const;

  /// A name for a tensor that starts with `wish` and is not taken.
  std::string new_name(std::string wish);
  std::string add_constant(const std::string& wish, Tensor value);
  void add(NodeDef node);
  /// Adds a node of ONNX's own domain, and returns `output`.
  std::string add(const std::string& op, std::vector<std::string> inputs, const std::string& output,
                  std::vector<AttributeDef> attributes = {});

  /// The bytes of the new model, without what no output needs. `ir_version` is the least that it must have.
  std::string finish(std::int64_t ir_version);

 private:
  [[nodiscard]] Expr value_of(const std::string& tensor) const;
  void take_names(const GraphDef& graph);

  ModelDef original_;
  ModelDef edited_;
  ir::Graph graph_;
  Import import_;
  Scope scope_;
  std::map<std::string, const NodeDef*> producers_;
  std::set<std::string> names_;
};

}  // namespace propfan::onnx
