// Compares constants by content. Different weights differ in their first bytes, so only equal ones are read whole.
#include "backends/cuda/shared_constants.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "passes/match.h"

namespace propfan::cuda {
namespace {

const Tensor* large_tensor(const ir::Node& node) {
  const Tensor* tensor = node.op == ir::Op::Constant ? passes::tensor_of(node.result()) : nullptr;
  return tensor != nullptr && tensor->type() != DataType::string && tensor->bytes() >= 1 << 16 ? tensor : nullptr;
}

}  // namespace

ir::GraphPtr SharedConstants::share(ir::GraphPtr graph) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(earlier_, [](const auto& other) { return other.expired(); });
  std::multimap<std::size_t, Tensor> by_bytes;
  for (const auto& weak : earlier_) {
    const std::shared_ptr<const ir::Graph> other = weak.lock();
    if (!other) continue;
    for (const ir::Node* node : other->nodes()) {
      if (const Tensor* tensor = large_tensor(*node)) by_bytes.emplace(tensor->bytes(), *tensor);
    }
  }
  const auto rule = [&](ir::Rewriter& rewriter, const ir::Node& node) -> ir::Expr {
    const Tensor* own = large_tensor(node);
    if (own == nullptr) return {};
    const auto [first, end] = by_bytes.equal_range(own->bytes());
    if (std::any_of(first, end, [&](const auto& entry) { return entry.second.data() == own->data(); })) return {};
    const auto equal = std::find_if(first, end, [&](const auto& entry) {
      return entry.second.type() == own->type() && std::memcmp(entry.second.data(), own->data(), own->bytes()) == 0;
    });
    return equal == end ? ir::Expr{} : constant(rewriter.graph(), equal->second.reshaped(own->shape()));
  };
  if (!by_bytes.empty()) graph = rewrite_values(*graph, rule);
  earlier_.emplace_back(graph);
  return graph;
}

}  // namespace propfan::cuda
