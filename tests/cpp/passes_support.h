// Short ways to make graphs for the tests of the rewrites, and to say what became of them.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/types.h"
#include "ir/build.h"
#include "ir/product.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;
using testing::ElementsAre;
using testing::IsEmpty;

/// The operations in order, without inputs, constants, Broadcasts and Reshapes: "MatMul+bias row[sub rsqrt]".
inline std::string steps(const Graph& graph) {
  std::vector<std::string> names;
  for (const Node* node : graph.nodes()) {
    if (node->op == Op::Input || node->op == Op::Constant || node->op == Op::Broadcast || node->op == Op::Reshape)
      continue;
    std::string name = node->op == Op::Map ? to_string(node->scalar) : to_string(node->op);
    if (node->op == Op::Fused) name = text("{}[{}]", node->attributes.text("form"), steps(*node->graphs[0]));
    if (node->op == Op::Product) {
      const ProductTerms terms = terms_of(*node);
      name =
          text("{}{}{}", to_string(core_of(*node)->op), terms.bias ? "+bias" : "", terms.residual ? "+residual" : "");
      if (terms.activation) name += text("+{}", to_string(*terms.activation));
    }
    if (node->op == Op::Attention) {
      name += std::string(node->input(3) ? "+mask" : "") + (node->attributes.flag("causal") ? "+causal" : "");
    }
    names.push_back(name);
  }
  return join(names, " ");
}

inline std::string steps(const GraphPtr& graph) { return steps(*graph); }

inline Expr first_of(const Graph& graph, Op op) {
  for (const Node* node : graph.nodes()) {
    if (node->op == op) return node->result();
  }
  return {};
}

inline bool any_node(const Node& /*node*/) { return true; }

class Passes : public testing::Test {
 protected:
  Expr input(const Dims& shape, DataType type = DataType::float32, std::vector<std::string> names = {}) {
    return graph.add_input(text("x{}", graph.inputs().size()), {type, shape}, std::move(names));
  }

  /// Numbers that differ from call to call, so that the graph does not take two constants for one.
  Expr weights(const Shape& shape, double scale = 1) {
    std::vector<double> numbers(element_count(shape));
    for (double& number : numbers) number = scale * (scalar::random(1, draws_++, false) + 0.25);
    return constant(graph, make_tensor(DataType::float32, shape, numbers));
  }

  /// A convolution that keeps the size, channels first as the importer gives it.
  Expr convolve(Expr x, std::int64_t channels) {
    const Expr kernel = weights({channels, 3, 3, x.dim(1).constant()});
    return move_axis(conv(move_axis(x, 1, -1), kernel, {{1, 1}, {1, 1}, {1, 1}, {1, 1}}, 1), -1, 1);
  }

  template <class... Values>
  const Graph& returning(Values... values) {
    (graph.add_output(text("y{}", graph.outputs().size()), values), ...);
    graph.prune();
    return graph;
  }

  Graph graph;
  Dim n = graph.new_symbol();
  Dim s = graph.new_symbol();

 private:
  std::uint64_t draws_ = 0;
};

}  // namespace propfan::passes
