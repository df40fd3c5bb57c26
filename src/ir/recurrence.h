// How to read a Recurrence node.
//
// It runs one or two chains, such as the directions of an LSTM, which share its graph and nothing else. Each chain has
// these in turn among the node's inputs and results:
//  - inputs: first states [batch, hidden], then in any order streams [steps, batch, hidden] and weights
//    [hidden, gates * hidden]. All but the weights may be Views.
//  - results: last states, then items [steps, batch, hidden].
// The graph is one step. Its inputs are a chain's, with each stream's part for that step, and its outputs are the next
// states and the items. It has only Maps and broadcast numbers, all [batch, hidden], MatMuls by weights, and Slices
// that take one gate from a MatMul.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace propfan::ir {

struct Recurrence {
  /// Of the graph.
  static constexpr std::size_t most_inputs = 24;
  static constexpr std::size_t most_outputs = 16;

  explicit Recurrence(const Node& recurrence);

  enum class Role : std::uint8_t { state, stream, weights };
  /// Of an input of the node or of the graph.
  [[nodiscard]] Role role(std::size_t input) const;
  /// The node's input for that one of the graph.
  [[nodiscard]] std::size_t input(std::size_t chain, std::size_t index) const;
  [[nodiscard]] std::size_t result(std::size_t chain, std::size_t index) const;
  /// Which input of the graph a product multiplies by.
  [[nodiscard]] std::size_t weights(std::size_t product) const;
  /// The node's input for those.
  [[nodiscard]] Expr weights_of(std::size_t chain, std::size_t product) const;
  [[nodiscard]] Exprs outputs() const;
  [[nodiscard]] std::int64_t gates(std::size_t product) const;

  struct Gate {
    std::size_t product;
    std::int64_t number;
  };
  /// If that node of the graph is one gate of a product.
  [[nodiscard]] std::optional<Gate> gate(const Node& inner) const;

  const Node& node;
  const Graph& step;
  std::size_t chains;
  std::size_t states;
  Dim steps;
  Dim batch;
  std::int64_t hidden;
  std::vector<const Node*> products;  // each after those that it reads
};

}  // namespace propfan::ir
