// Finds the last reader of each stored value.
#include "runtime/liveness.h"

namespace propfan::runtime {

Liveness::Liveness(const ir::Graph& graph) {
  for (const ir::Node* node : graph.nodes()) {
    first_value_.push_back(last_reader_.size());
    last_reader_.insert(last_reader_.end(), node->types.size(), node->id);
    if (is_alias(*node)) continue;
    last_node_ = node;
    for (const ir::Expr input : node->inputs) {
      if (input) last_reader_[index(storage_of(input))] = node->id;
    }
  }
  output_.assign(value_count(), -1);
  for (std::size_t i = graph.outputs().size(); i-- > 0;) {
    const std::size_t value = index(storage_of(graph.outputs()[i].value));
    last_reader_[value] = std::numeric_limits<int>::max();
    output_[value] = static_cast<int>(i);
  }
}

}  // namespace propfan::runtime
