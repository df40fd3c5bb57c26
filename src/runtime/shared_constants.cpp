// Compares by content. Two different weights differ within their first bytes, so only a match is read whole.
#include "runtime/shared_constants.h"

#include <algorithm>
#include <cstring>

#include "runtime/routine.h"

namespace propfan::runtime {
namespace {

constexpr std::size_t least_bytes = std::size_t{64} << 10U;

const Tensor* large_tensor(const ir::Node& node) {
  if (node.op != ir::Op::Constant || node.type().element == DataType::string) return nullptr;
  const Tensor& tensor = node.attributes.tensor("value");
  return tensor.bytes() >= least_bytes ? &tensor : nullptr;
}

void collect(const Program& program, std::vector<const Tensor*>& tensors) {
  for (const ir::Node* node : program.graph().nodes()) {
    if (const Tensor* tensor = large_tensor(*node)) tensors.push_back(tensor);
  }
  for (const Phase& phase : program.phases()) {
    for (const auto& routine : phase.routines) collect(routine->first_program(), tensors);
  }
}

}  // namespace

void share_constants(ir::Graph& graph, const Program& earlier) {
  std::vector<const Tensor*> known;
  collect(earlier, known);
  for (ir::Node* node : graph.nodes()) {
    const Tensor* own = large_tensor(*node);
    if (own == nullptr) continue;
    if (std::ranges::any_of(known, [&](const Tensor* other) { return other->data() == own->data(); })) continue;
    const auto same = std::ranges::find_if(known, [&](const Tensor* other) {
      return other->type() == own->type() && other->shape() == own->shape() &&
             std::memcmp(other->data(), own->data(), own->bytes()) == 0;
    });
    if (same != known.end()) node->attributes.set_tensor("value", **same);
  }
}

}  // namespace propfan::runtime
