// Computes only the rows that a later Slice keeps. A classifier that reads one token of a transformer's result then
// runs all that follows the last keys and values on that token alone.
#include <algorithm>

#include "passes/match.h"
#include "passes/rewrites.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// A range along one axis.
struct Part {
  std::int64_t axis = 0;
  Dim start;
  Dim size;

  [[nodiscard]] Part on(std::int64_t other_axis) const { return {other_axis, start, size}; }
  friend bool operator==(const Part&, const Part&) = default;
};

/// For each input the part that is needed, or nothing for all of it.
using Needs = std::vector<std::optional<Part>>;

/// What a Slice keeps, if that is a small part of one axis, at a place that is known before anything runs.
std::optional<Part> part_kept(const Node& node) {
  std::optional<Part> part;
  for (int axis = 0; axis < node.result().rank(); ++axis) {
    const Dim& start = node.attributes.dims("starts")[axis];
    const Dim& size = node.result().dim(axis);
    const Dim& whole = node.input(0).dim(axis);
    if (node.attributes.ints("steps")[axis] != 1) return std::nullopt;
    if (start == 0 && size == whole) continue;
    if (part || !size.is_constant() || size.constant() * 2 > whole.upper()) return std::nullopt;
    part = {axis, start, size};
  }
  const auto is_early = [&](int symbol) {
    return node.graph->definer(symbol) && node.graph->definer(symbol)->op == Op::Input;
  };
  return std::ranges::all_of(symbols_used(node), is_early) ? part : std::nullopt;
}

std::optional<Needs> needs_of_reshape(const Node& node, const Part& part) {
  const Dims& from = node.input(0).shape();
  const Dims& to = node.type().shape;
  for (std::int64_t axis = 0; axis < std::ssize(from); ++axis) {
    if (from[axis] == to[part.axis] &&
        product(std::span(from).first(axis)) == product(std::span(to).first(part.axis)) &&
        product(std::span(from).subspan(axis)) == product(std::span(to).subspan(part.axis))) {
      return Needs{part.on(axis)};
    }
  }
  return std::nullopt;
}

/// What it takes to compute that part of the node's result; nothing if it cannot be computed alone.
std::optional<Needs> needs_of(const Node& node, const Part& part) {
  Needs needs(node.inputs.size());
  if (needs.empty()) return std::nullopt;
  needs[0] = part;
  const std::int64_t last = std::ssize(node.type().shape) - 1;
  switch (node.op) {
    case Op::Map:
      return Needs(node.inputs.size(), part);
    case Op::Reshape:
      return needs_of_reshape(node, part);
    case Op::Transpose:
      return Needs{part.on(node.attributes.ints("permutation")[part.axis])};
    case Op::Norm:
      return part.axis != last ? std::optional(needs) : std::nullopt;
    case Op::Softmax:
      return part.axis != node.attributes.integer("axis") ? std::optional(needs) : std::nullopt;
    case Op::MatMul:
      return part.axis != last && needs.size() == 2 && node.input(1).rank() == 2 ? std::optional(needs) : std::nullopt;
    case Op::Attention:
      // Causal queries are counted from the last, so only the last ones can stand alone.
      if (part.axis != 1 || (node.attributes.flag("causal") && part.start + part.size != node.result().dim(1))) break;
      if (node.input(3) && node.input(3).dim(2) != 1) needs[3] = part.on(2);
      return needs;
    default:
      break;
  }
  return std::nullopt;
}

struct Plan {
  std::size_t askers = 0;  // readers that want `part` and no more
  std::optional<Part> part;
  std::optional<Needs> needs;  // set if the node computes only `part`
};

std::vector<Plan> make_plans(const Graph& graph) {
  const Uses uses(graph);
  std::vector<Plan> plans(graph.nodes().size());
  const auto ask = [&](Expr value, const std::optional<Part>& part) {
    if (!part) return;
    Plan& plan = plans[value->id];
    if (!plan.part) plan.part = part;
    if (plan.part == part) ++plan.askers;
  };
  for (auto place = graph.nodes().rbegin(); place != graph.nodes().rend(); ++place) {
    const Node& node = **place;
    Plan& plan = plans[node.id];
    if (node.op == Op::Slice) ask(node.input(0), part_kept(node));
    if (!plan.part || uses.is_output(node) || plan.askers != uses.readers(node).size()) continue;
    plan.needs = needs_of(node, *plan.part);
    for (std::size_t i = 0; plan.needs && i < node.inputs.size(); ++i) ask(node.inputs[i], (*plan.needs)[i]);
  }
  return plans;
}

}  // namespace

GraphPtr hoist_slices(const Graph& graph) {
  const std::vector<Plan> plans = make_plans(graph);
  return rewrite_values(graph, [&](Rewriter& rewriter, const Node& node) {
    if (node.op == Op::Slice && plans[node.input(0)->id].needs) return rewriter[node.input(0)];
    const Plan& plan = plans[node.id];
    if (!plan.needs) return Expr{};
    Exprs inputs = rewriter.inputs(node);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const std::optional<Part>& part = (*plan.needs)[i];
      if (part && !plans[node.inputs[i]->id].needs)
        inputs[i] = slice_axis(inputs[i], part->axis, part->start, part->size);
    }
    if (node.op != Op::Reshape) return rebuild(node, std::move(inputs));
    Dims shape = node.type().shape;
    shape[plan.part->axis] = plan.part->size;
    return reshape(inputs[0], shape);
  });
}

}  // namespace propfan::passes
