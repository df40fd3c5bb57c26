// Building the graph inside a Fused or Product node.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace propfan::ir {

/// A body, and the values of the graph around it that its inputs stand for.
class BodyBuilder {
 public:
  explicit BodyBuilder(Graph& outer);

  [[nodiscard]] Graph& graph() const { return *body_; }
  [[nodiscard]] const Exprs& inputs() const { return inputs_; }

  /// Adds an input for `outer`. A null one keeps a place, and gives null.
  Expr take(Expr outer);
  /// Instead computes `outer` again, from the inputs of the Fused node with one result that it is, or is a Reshape of.
  Expr recompute(Expr outer);
  /// Adds the node to the graph around, without what the results do not need.
  Node& finish(Op op, Attributes attributes, const Exprs& results);

 private:
  Graph& outer_;
  GraphPtr body_;
  Exprs inputs_;
};

/// Builds the nodes of `body` in `graph` exactly as they are, and gives its first result. `given` is asked about each
/// node in turn: it has the values of the inputs, and may replace others. A node keeps its sources if it has any.
Expr copy_body(const Graph& body, Graph& graph, const std::function<Expr(const Node&)>& given);
/// The same on these inputs, in their graph.
Expr copy_body(const Graph& body, const Exprs& inputs);

/// The place of an Input node among its graph's inputs.
inline std::size_t input_index(const Node& input) {
  return static_cast<std::size_t>(input.attributes.integer("index"));
}

}  // namespace propfan::ir
