// Makes one MatMul of several that apply constant weights to the same value. Its result is sliced, so this is only for
// products whose readers rearrange them anyway, and so can read a slice in place.
#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_map>

#include "core/types.h"
#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// Slices that start at multiples of this are aligned for vector loads.
constexpr std::int64_t width_multiple = 8;

struct Member {
  Expr product;
  Expr end;  // the product, or its sum with the bias
  const Tensor* bias = nullptr;
  std::int64_t start = 0;
};

struct Group {
  std::vector<Member> members;
  std::int64_t width = 0;
  Expr merged;
};

std::optional<Member> as_member(const Node& node, const Uses& uses) {
  if (node.op != Op::MatMul || node.inputs.size() != 2 || !is_arithmetic_float(node.type().element))
    return std::nullopt;
  const Tensor* weights = tensor_of(node.input(1));
  if (!weights || weights->shape().size() != 2 || weights->size() == 0) return std::nullopt;
  if (weights->shape()[1] % width_multiple != 0 || !only_reader(uses, node.input(1))) return std::nullopt;
  Member member{node.result(), node.result()};
  if (const Expr sum = only_reader(uses, member.product); sum.is(Scalar::add)) {
    member.bias = tensor_of(repeated_vector(other_operand(*sum.node, member.product), member.product.dim(-1)));
    if (member.bias) member.end = sum;
  }
  const auto rearranges = [](const Node* reader) {
    return reader->op == Op::Reshape || reader->op == Op::Transpose || reader->op == Op::Slice;
  };
  const bool suits =
      !uses.is_output(*member.end.node) && std::ranges::all_of(uses.readers(*member.end.node), rearranges);
  return suits ? std::optional(member) : std::nullopt;
}

/// Copies `part` into the columns of `whole` from `start`.
void copy_columns(const Tensor& part, std::int64_t rows, const Tensor& whole, std::int64_t start) {
  const std::size_t part_row = part.bytes() / rows;
  const std::size_t whole_row = whole.bytes() / rows;
  std::byte* to = whole.data<std::byte>() + start * size_of(whole.type());
  for (std::int64_t row = 0; row < rows; ++row) {
    std::memcpy(to + row * whole_row, part.data<std::byte>() + row * part_row, part_row);
  }
}

Expr merge(const Rewriter& rewriter, const Group& group) {
  Graph& graph = rewriter.graph();
  const Expr first = group.members[0].product;
  const std::int64_t rows = first->input(1).dim(0).constant();
  const Tensor weights(first.element(), {rows, group.width});
  const Tensor bias = zeros(first.element(), {group.width});
  for (const Member& member : group.members) {
    copy_columns(*tensor_of(member.product->input(1)), rows, weights, member.start);
    if (member.bias) copy_columns(*member.bias, 1, bias, member.start);
    absorb_sources(graph, member.end);
    absorb_sources(graph, member.product);
  }
  const Expr product = matmul(rewriter[first->input(0)], constant(graph, weights));
  return std::ranges::any_of(group.members, &Member::bias) ? product + constant(graph, bias) : product;
}

}  // namespace

GraphPtr merge_products(const Graph& graph) {
  const Uses uses(graph);
  std::map<std::pair<int, int>, Group> by_operand;
  std::unordered_map<const Node*, std::pair<Group*, std::int64_t>> by_end;
  for (const Node* node : graph.nodes()) {
    std::optional<Member> member = as_member(*node, uses);
    if (!member) continue;
    Group& group = by_operand[{node->input(0)->id, node->input(0).index}];
    member->start = group.width;
    group.width += node->input(1).dim(1).constant();
    group.members.push_back(*member);
    by_end[member->end.node] = {&group, member->start};
  }
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    const auto found = by_end.find(&node);
    if (found == by_end.end() || found->second.first->members.size() < 2) return Expr{};
    const auto [group, start] = found->second;
    if (!group->merged) group->merged = merge(rewriter, *group);
    return slice_axis(group->merged, -1, start, node.result().dim(-1));
  });
}

}  // namespace propfan::passes
