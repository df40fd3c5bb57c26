// Where strided Slices share out the result of element-wise work, each computes its own part and nothing is stored in
// between. A Resize that halves an image then reads it once.
#include "backends/cpu/lower.h"
#include "ir/rewrite.h"
#include "passes/match.h"

namespace propfan::cpu {

using namespace ir;

namespace {

constexpr std::size_t most_slices = 4;
constexpr int most_depth = 4;

/// Whether its readers are Slices that keep no more elements together than it has.
bool is_shared_out(const Uses& uses, Expr x) {
  const std::vector<const Node*>& readers = uses.readers(*x.node);
  if (!x.is(Op::Map) || uses.is_output(*x.node) || readers.size() < 2 || readers.size() > most_slices) return false;
  return std::ranges::all_of(readers, [&](const Node* reader) {
    const auto thins = [&](std::int64_t step) { return step >= std::ssize(readers); };
    return reader->op == Op::Slice && std::ranges::any_of(reader->attributes.ints("steps"), thins);
  });
}

Expr slice_operands(const Rewriter& rewriter, const Node& slice, const Node& map, int depth) {
  Exprs operands;
  for (const Expr input : map.inputs) {
    const bool is_own = input.is(Op::Map) && rewriter.uses().has_one_reader(input) && depth < most_depth;
    operands.push_back(is_own ? slice_operands(rewriter, slice, *input.node, depth + 1)
                              : passes::rebuild(slice, {rewriter[input]}));
  }
  return passes::rebuild(map, std::move(operands));
}

}  // namespace

GraphPtr thin_maps(const Graph& graph) {
  return rewrite_values(graph, [](Rewriter& rewriter, const Node& node) -> Expr {
    if (node.op != Op::Slice || !is_shared_out(rewriter.uses(), node.input(0))) return {};
    return slice_operands(rewriter, node, *node.input(0).node, 1);
  });
}

}  // namespace propfan::cpu
