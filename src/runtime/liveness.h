// Which stored value each result of a program is, and how long it is needed.
#pragma once

#include <limits>
#include <vector>

#include "ir/graph.h"

namespace propfan::runtime {

/// A Reshape, a View or a Join is another name for its first operand's memory.
inline bool is_alias(const ir::Node& node) {
  return node.op == ir::Op::Reshape || node.op == ir::Op::View || node.op == ir::Op::Join;
}

/// The value whose memory `value` is in.
inline ir::Expr storage_of(ir::Expr value) {
  while (is_alias(*value.node)) value = value->inputs[0];
  return value;
}

/// All that a reader of `value` waits for: that, or the parts of a Join.
inline ir::Exprs parts_of(ir::Expr value) {
  while (is_alias(*value.node) && !value.is(ir::Op::Join)) value = value->inputs[0];
  return value.is(ir::Op::Join) ? value->inputs : ir::Exprs{value};
}

class Liveness {
 public:
  explicit Liveness(const ir::Graph& graph);

  [[nodiscard]] std::size_t value_count() const { return last_reader_.size(); }
  [[nodiscard]] std::size_t index(ir::Expr value) const { return first_value_[value->id] + value.index; }
  /// The id of the last node that needs a stored value; larger than any id for an output of the graph.
  [[nodiscard]] int last_reader(ir::Expr stored) const { return last_reader_[index(stored)]; }
  /// The first output of the graph that a stored value is, else -1.
  [[nodiscard]] int output(ir::Expr stored) const { return output_[index(stored)]; }
  /// The last node that is no alias, if there is one.
  [[nodiscard]] const ir::Node* last_node() const { return last_node_; }

 private:
  std::vector<std::size_t> first_value_;
  std::vector<int> last_reader_;
  std::vector<int> output_;
  const ir::Node* last_node_ = nullptr;
};

}  // namespace propfan::runtime
