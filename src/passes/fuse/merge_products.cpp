// Makes one MatMul of several that apply constant weights to the same value. Its result is sliced, so this is only for
// products whose readers rearrange or normalise them anyway, and so can read a slice in place. Quantised products take
// so little time that a launch saved outweighs an epilogue lost, so there the readers may be Maps too.
#include <algorithm>
#include <cstring>
#include <map>
#include <tuple>
#include <unordered_map>

#include "core/types.h"
#include "passes/match.h"
#include "passes/quantise/float_integer_products.h"
#include "passes/quantise/quantised_weights.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// Slices that start at multiples of this are aligned for vector loads.
constexpr std::int64_t width_multiple = 8;

struct Member {
  Expr product;
  Expr end;             // the product, with its steps and its bias
  Expr quantised = {};  // the Dequantise of its weights, if any
  Expr step = {};       // of a dynamically quantised operand; the sums are multiplied by it times `weight_steps`
  const Tensor* weight_steps = nullptr;
  const Tensor* bias = nullptr;
  std::int64_t start = 0;
};

struct Group {
  std::vector<Member> members;
  std::int64_t width = 0;
  Expr merged;

  [[nodiscard]] std::vector<const Node*> weights() const {
    std::vector<const Node*> all(members.size());
    std::ranges::transform(members, all.begin(), [](const Member& member) { return member.product->input(1).node; });
    return all;
  }
};

/// By their operand, its step, and the form of their weights.
using Groups = std::map<std::tuple<int, int, int, std::uint64_t>, Group>;
/// By the weights that were joined.
using Joined = std::map<std::vector<const Node*>, Expr>;

/// Whether the product is all that reads its weights, and what they are made from.
bool owns_weights(const Node& product, const Uses& uses) {
  for (Expr x = product.input(1); x; x = x->input(0)) {
    if (!only_reader(uses, x)) return false;
  }
  return true;
}

/// Takes in the casts and the factor that make real numbers of integer sums.
void take_steps(Member& member, const Uses& uses) {
  const Expr sums = only_reader(uses, member.product);
  const Expr real = sums.is(Scalar::cast) && sums.element() == DataType::int32 ? only_reader(uses, sums) : Expr{};
  const Expr scaled = real.is(Scalar::cast) && real.element() == DataType::float32 ? only_reader(uses, real) : Expr{};
  if (!scaled.is(Scalar::mul)) return;
  const auto source = [](Expr x) { return without_reshapes(unbroadcast(x)); };
  const Expr spread = other_operand(*scaled.node, real);
  const Expr factor = source(spread);
  if (!factor.is(Scalar::mul) || (product(factor.shape()) != 1 && !repeated_vector(spread, real.dim(-1)))) return;
  for (const std::size_t i : {0, 1}) {
    const Expr step = source(factor->input(i));
    const Expr own = source(factor->input(1 - i));
    if (step.index != 0 || product(step.shape()) != 1 || !own.is(Op::Constant) ||
        product(own.shape()) != product(factor.shape()))
      continue;
    member.step = step;
    member.weight_steps = tensor_of(own);
    member.end = scaled;
  }
}

std::optional<Member> as_member(const Node& node, const Uses& uses) {
  if (node.op != Op::MatMul || !is_arithmetic_float(node.type().element)) return std::nullopt;
  const Expr weights = node.input(1);
  Member member{.product = node.result(), .end = node.result(), .quantised = match_quantised_weights(weights)};
  if (!member.quantised && (!weights.is(Op::Constant) || has_quantised_rows(node.attributes))) return std::nullopt;
  if (weights.rank() != 2 || product(weights.shape()) == 0) return std::nullopt;
  if (weights.dim(1).constant() % width_multiple != 0) return std::nullopt;
  if (member.quantised && !owns_weights(node, uses)) return std::nullopt;
  if (has_plain_sums(node)) take_steps(member, uses);
  if (const Expr sum = only_reader(uses, member.end); sum.is(Scalar::add)) {
    member.bias = tensor_of(repeated_vector(other_operand(*sum.node, member.end), member.product.dim(-1)));
    if (member.bias) member.end = sum;
  }
  const auto rearranges = [&](const Node* reader) {
    if ((member.quantised || has_plain_sums(node)) && reader->op == Op::Map) return true;
    return reader->op == Op::Reshape || reader->op == Op::Transpose || reader->op == Op::Slice ||
           reader->op == Op::Norm;
  };
  const bool suits =
      !uses.is_output(*member.end.node) && std::ranges::all_of(uses.readers(*member.end.node), rearranges);
  return suits ? std::optional(member) : std::nullopt;
}

/// Layers that share their weights, as ALBERT's do, can share the joined ones. Any other reader would need a copy.
void leave_out_shared(Groups& groups, const Uses& uses) {
  std::map<std::vector<const Node*>, std::size_t> repeats;
  for (const auto& [key, group] : groups) ++repeats[group.weights()];
  for (auto& [key, group] : groups) {
    const std::vector<const Node*> weights = group.weights();
    const auto is_replaced = [&](const Node* own) {
      return !uses.is_output(*own) && uses.readers(*own).size() == repeats[weights];
    };
    if (std::ranges::all_of(weights, is_replaced)) continue;
    std::erase_if(group.members, [&](const Member& member) { return !owns_weights(*member.product.node, uses); });
  }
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

Expr join_columns(Graph& graph, const Group& group) {
  const Expr first = group.members[0].product;
  const std::int64_t rows = first->input(1).dim(0).constant();
  const Tensor weights(first.element(), {rows, group.width});
  for (const Member& member : group.members) {
    copy_columns(*tensor_of(member.product->input(1)), rows, weights, member.start);
  }
  return constant(graph, weights);
}

/// The Concat is left to `join_rows`, or to constant folding.
Expr join_quantised_rows(Graph& graph, const Group& group) {
  const Member& first = group.members[0];
  Exprs parts;
  for (const Member& member : group.members) {
    parts.push_back(constant(graph, *tensor_of(member.quantised->input(0))));
    absorb_sources(graph, member.quantised);
  }
  return cast(transpose(rebuild(*first.quantised.node, {concat(parts, 0)}), {1, 0}), first.product.element());
}

Expr apply_steps(const Rewriter& rewriter, const Group& group, Expr sums) {
  std::vector<double> steps;
  for (const Member& member : group.members) {
    std::ranges::copy(to_doubles(*member.weight_steps), std::back_inserter(steps));
    steps.resize(member.start + member.product.dim(-1).constant(), double{steps.back()});
  }
  const Expr by_column = constant(rewriter.graph(), make_tensor(DataType::float32, {group.width}, steps));
  const Expr factor = reshape(rewriter[group.members[0].step], {}) * by_column;
  return cast(cast(sums, DataType::int32), DataType::float32) * factor;
}

Expr merge(const Rewriter& rewriter, const Group& group, Joined& joined) {
  Graph& graph = rewriter.graph();
  const Expr first = group.members[0].product;
  const Tensor bias = zeros(first.element(), {group.width});
  for (const Member& member : group.members) {
    if (member.bias) copy_columns(*member.bias, 1, bias, member.start);
    absorb_sources(graph, member.end);
    absorb_sources(graph, member.product);
  }
  Expr& weights = joined[group.weights()];
  if (!weights) weights = group.members[0].quantised ? join_quantised_rows(graph, group) : join_columns(graph, group);
  Expr product = emit(graph, Op::MatMul, {rewriter[first->input(0)], weights}, first->attributes);
  if (group.members[0].step) product = apply_steps(rewriter, group, product);
  return std::ranges::any_of(group.members, &Member::bias) ? product + constant(graph, bias) : product;
}

}  // namespace

GraphPtr merge_products(const Graph& graph) {
  const Uses uses(graph);
  Groups groups;
  for (const Node* node : graph.nodes()) {
    const std::optional<Member> member = as_member(*node, uses);
    if (!member) continue;
    const std::uint64_t form = member->quantised ? member->quantised->attributes.hash() : node->attributes.hash();
    const int step = member->step ? member->step->id : -1;
    groups[{node->input(0)->id, node->input(0).index, step, form}].members.push_back(*member);
  }
  leave_out_shared(groups, uses);
  std::unordered_map<const Node*, std::pair<Group*, std::int64_t>> by_end;
  for (auto& [key, group] : groups) {
    for (Member& member : group.members) {
      member.start = group.width;
      group.width += member.product.dim(-1).constant();
      by_end[member.end.node] = {&group, member.start};
    }
  }
  Joined joined;
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    const auto found = by_end.find(&node);
    if (found == by_end.end() || found->second.first->members.size() < 2) return Expr{};
    const auto [group, start] = found->second;
    if (!group->merged) group->merged = merge(rewriter, *group, joined);
    return slice_axis(group->merged, -1, start, node.result().dim(-1));
  });
}

}  // namespace propfan::passes
