// Compares constants by content. Different weights differ in their first bytes, so only equal ones are read whole.
#include "runtime/shared_constants.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace propfan::runtime {
namespace {

constexpr std::size_t least_bytes = std::size_t{64} << 10U;

const Tensor* large_tensor(const ir::Node& node) {
  if (node.op != ir::Op::Constant || node.type().element == DataType::string) return nullptr;
  const Tensor& tensor = node.attributes.tensor("value");
  return tensor.bytes() >= least_bytes ? &tensor : nullptr;
}

}  // namespace

void SharedConstants::share(const ir::GraphPtr& graph) {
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
  for (ir::Node* node : graph->nodes()) {
    const Tensor* own = large_tensor(*node);
    if (own == nullptr) continue;
    const auto [first, end] = by_bytes.equal_range(own->bytes());
    if (std::any_of(first, end, [&](const auto& entry) { return entry.second.data() == own->data(); })) continue;
    const auto equal = std::find_if(first, end, [&](const auto& entry) {
      return entry.second.type() == own->type() && std::memcmp(entry.second.data(), own->data(), own->bytes()) == 0;
    });
    if (equal != end) node->attributes.set_tensor("value", equal->second.reshaped(own->shape()));
  }
  earlier_.emplace_back(graph);
}

}  // namespace propfan::runtime
