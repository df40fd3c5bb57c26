// `transformers` exports attention that has no mask with a constant of zeros, which would keep kernels off their
// fastest path.
#include <algorithm>
#include <span>

#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

bool adds_nothing(Expr mask) {
  const Tensor* terms = tensor_of(unbroadcast(mask));
  const auto is_zero = [](std::byte byte) { return byte == std::byte{0}; };
  return terms && std::ranges::all_of(std::span(terms->data<std::byte>(), terms->bytes()), is_zero);
}

}  // namespace

GraphPtr drop_empty_masks(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) {
    if (node.op != Op::Attention || !node.input(3) || !adds_nothing(node.input(3))) return Expr{};
    Exprs inputs = rewriter.inputs(node);
    inputs[3] = {};
    Attributes attributes;
    for (const auto& [name, value] : node.attributes.items()) {
      if (name != "replacing") attributes.set(name, value);
    }
    return emit(rewriter.graph(), Op::Attention, inputs, attributes);
  });
}

}  // namespace propfan::passes
