// Rebuilds each node that reads a Transpose on that Transpose's operand, and transposes its result instead.
#include "passes/simplify/sink_transposes.h"

#include <algorithm>

#include "passes/layout.h"
#include "passes/match.h"
#include "passes/recognise/norms_over_space.h"
#include "passes/rewrites.h"
#include "passes/simplify/simplify.h"

namespace propfan::passes {

using namespace ir;

namespace {

const Ints& permutation_of(Expr x) { return x->attributes.ints("permutation"); }

bool moves_elements(const Dims& shape, Ints permutation) {
  std::erase_if(permutation, [&](std::int64_t axis) { return shape[axis] == 1; });
  return !std::ranges::is_sorted(permutation);
}

/// The permutation to take out of several operands, if that leaves fewer large Transposes, or with `eager` no more.
std::optional<Ints> common_permutation(const Exprs& operands, bool eager) {
  const auto is_candidate = [](Expr x) { return unbroadcast(x).is(Op::Transpose) && !expands(x); };
  const auto first = std::ranges::find_if(operands, is_candidate);
  if (first == operands.end()) return std::nullopt;
  const Ints& permutation = permutation_of(unbroadcast(*first));
  int saved = 0;
  for (const Expr x : operands) {
    if (is_candidate(x)) {
      saved += permutation_of(unbroadcast(x)) == permutation ? 1 : -1;
    } else if (!expands(x) && !unbroadcast(x).is(Op::Constant) && moves_elements(x.shape(), inverse(permutation))) {
      --saved;
    }
  }
  return saved > 0 || (saved == 0 && eager) ? std::optional(permutation) : std::nullopt;
}

/// The node's attributes for operands whose axis permutation[i] is the present axis i; none if it cannot move.
std::optional<Attributes> permuted_attributes(const Node& node, const Ints& permutation) {
  Attributes attributes = node.attributes;
  const Ints back = inverse(permutation);
  const std::int64_t last = std::ssize(permutation) - 1;
  switch (node.op) {
    case Op::Map:
      return attributes;
    case Op::Norm:
    case Op::MatMul:
      return permutation.back() == last ? std::optional(attributes) : std::nullopt;
    case Op::Slice:
      attributes.set_ints("steps", permuted(node.attributes.ints("steps"), back));
      for (const char* name : {"starts", "shape"})
        attributes.set_dims(name, permuted(node.attributes.dims(name), back));
      return attributes;
    case Op::Pad:
      for (const char* name : {"before", "after"})
        attributes.set_dims(name, permuted(node.attributes.dims(name), back));
      return attributes;
    case Op::Reduce: {
      Ints axes = permuted(permutation, node.attributes.ints("axes"));
      std::ranges::sort(axes);
      return attributes.set_ints("axes", axes);
    }
    default: {
      const std::int64_t axis = node.attributes.integer("axis");
      // A Softmax is fastest along the last axis, and a Gather keeps the other axes in place only with a list.
      if (node.op == Op::Softmax && axis == last && permutation[axis] != last) return std::nullopt;
      if (node.op == Op::Gather && node.input(1).rank() != 1) return std::nullopt;
      return attributes.set_int("axis", permutation[axis]);
    }
  }
}

/// How many of its first inputs have the axes of its result; 0 if no Transpose passes through it.
std::size_t aligned_inputs(const Node& node) {
  switch (node.op) {
    case Op::Map:
    case Op::Concat:
      return node.inputs.size();
    case Op::MatMul:
      return node.inputs.size() == 2 && node.input(1).rank() == 2 ? 1 : 0;
    case Op::Slice:
    case Op::Pad:
    case Op::Gather:
    case Op::Reduce:
    case Op::ArgReduce:
    case Op::PrefixScan:
    case Op::Softmax:
      return 1;
    case Op::Norm:
      return is_norm_over_space(node) ? 0 : 1;
    default:
      return 0;
  }
}

/// By node id: whether a Transpose that sinks through the node can meet another.
std::vector<bool> leads_to_transpose(const Graph& graph) {
  std::vector<bool> leads(graph.nodes().size());
  for (auto place = graph.nodes().rbegin(); place != graph.nodes().rend(); ++place) {
    const Node& node = **place;
    if (node.op == Op::Transpose || (node.op == Op::Broadcast && leads[node.id])) leads[node.input(0)->id] = true;
    if (!leads[node.id] || node.op == Op::Norm || node.op == Op::MatMul) continue;
    for (std::size_t i = 0; i < aligned_inputs(node); ++i) leads[node.inputs[i]->id] = true;
  }
  return leads;
}

/// Upsampling repeats elements along new axes and merges each into the axis before it. The same can be done to the
/// operand of a Transpose, with each new axis beside its own there.
Expr sink_through_upsampling(Expr repeated, const Dims& shape) {
  const Expr moved = unbroadcast(repeated);
  if (!expands(repeated) || !moved.is(Op::Transpose) || moved.dim(0) != repeated.dim(0)) return {};
  // The heads that grouped attention repeats look the same, but keep their last axis, and are better not copied.
  Ints sources = permutation_of(moved);
  std::erase_if(sources, [&](std::int64_t axis) { return moved->input(0).dim(axis) == 1; });
  if (sources.empty() || sources.back() == std::ranges::max(sources)) return {};
  Ints order;
  for (const std::int64_t axis : inverse(permutation_of(moved))) {
    if (moved.dim(axis) == 1 && axis > 0) continue;
    order.push_back(axis);
    for (std::int64_t next = axis + 1; next < moved.rank() && moved.dim(next) == 1; ++next) order.push_back(next);
  }
  const Dims sizes = permuted(repeated.shape(), order);
  Layout layout(repeated.shape(), permuted(dense_strides(sizes), inverse(order)), 0);
  const std::optional<Dims> strides = layout.reshape(shape) ? layout.strides() : std::nullopt;
  const std::optional<Ints> merged = strides ? memory_order(shape, *strides) : std::nullopt;
  if (!merged) return {};
  const Expr source = reshape(moved->input(0), permuted(moved.shape(), order));
  return transpose(reshape(broadcast_to(source, sizes), permuted(shape, *merged)), inverse(*merged));
}

}  // namespace

GraphPtr sink_transposes(const Graph& graph) {
  return sink_transposes_with(graph, [](Rewriter&, const Node&) { return Expr{}; });
}

GraphPtr sink_transposes_with(const Graph& graph, const std::function<Expr(Rewriter&, const Node&)>& rule) {
  const std::vector<bool> eager = leads_to_transpose(graph);
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    if (const Expr replaced = rule(rewriter, node)) return replaced;
    if (node.op == Op::Reshape) {
      const Expr upsampled = sink_through_upsampling(rewriter[node.input(0)], node.type().shape);
      return upsampled ? upsampled : simplified(rewriter.copy(node, rewriter.inputs(node))[0]);
    }
    const std::size_t count = aligned_inputs(node);
    if (count == 0) return Expr{};
    Exprs inputs = rewriter.inputs(node);
    const auto permutation =
        common_permutation({inputs.begin(), inputs.begin() + static_cast<int>(count)}, eager[node.id]);
    const auto attributes = permutation ? permuted_attributes(node, *permutation) : std::nullopt;
    if (!attributes) return Expr{};
    for (std::size_t i = 0; i < count; ++i) inputs[i] = transpose(inputs[i], inverse(*permutation));
    return transpose(emit(rewriter.graph(), node.op, std::move(inputs), *attributes), *permutation);
  });
}

}  // namespace propfan::passes
