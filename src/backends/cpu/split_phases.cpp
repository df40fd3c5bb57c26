// Computes a strided ConvTranspose without multiplying by the zeros between its inputs. Output i * stride + phase takes
// only the taps t * stride + phase, so each phase is a small plain convolution. They run as one, and are interleaved.
#include <algorithm>

#include "backends/cpu/lower.h"
#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::cpu {

using namespace ir;

namespace {

/// From [O, kernel…, C] to [groups * phases… * O / groups, taps…, C], with the taps reversed.
Expr phase_weights(Expr weights, const Ints& strides, Index groups) {
  const Index rank = std::ssize(strides);
  Dims split = {groups, floor_div(weights.dim(0), groups)};
  Dims merged = {weights.dim(0) * element_count(strides)};
  Dims after(rank + 2);
  for (Index axis = 0; axis < rank; ++axis) {
    const Dim taps = ceil_div(weights.dim(axis + 1), strides[axis]);
    after[axis + 1] = taps * strides[axis] - weights.dim(axis + 1);
    split.insert(split.end(), {taps, strides[axis]});
    merged.push_back(taps);
  }
  split.push_back(weights.dim(-1));
  merged.push_back(weights.dim(-1));
  weights = reshape(pad(weights, Dims(rank + 2), after), split);
  for (Index axis = 0; axis < rank; ++axis) weights = move_axis(weights, 3 + 2 * axis, 1 + axis);
  weights = reshape(weights, merged);
  for (Index axis = 0; axis < rank; ++axis) weights = reverse(weights, axis + 1);
  return weights;
}

/// From [N, positions…, groups * phases… * O / groups] to [N, (positions * phases)…, O].
Expr interleave(Expr x, const Ints& strides, Index groups, const Dim& channels) {
  const Index rank = std::ssize(strides);
  Dims split = x.shape();
  split.back() = groups;
  split.insert(split.end(), strides.begin(), strides.end());
  split.push_back(floor_div(channels, groups));
  Dims merged = x.shape();
  merged.back() = channels;
  x = reshape(x, split);
  for (Index axis = 0; axis < rank; ++axis) {
    x = move_axis(x, rank + 2 + axis, 2 + 2 * axis);
    merged[axis + 1] = merged[axis + 1] * strides[axis];
  }
  return reshape(x, merged);
}

Expr split_node(Rewriter& rewriter, const Node& node) {
  if (node.op != Op::ConvTranspose) return {};
  const Sliding sliding = Sliding::of(node);
  const Index rank = std::ssize(sliding.strides);
  const Ints ones(rank, 1);
  // With one channel in a group, the plain decomposition is depthwise, which is faster for all its zeros.
  if (sliding.strides == ones || sliding.dilations != ones || node.input(1).dim(-1) == 1) return {};
  // The evaluator, which takes float64, would not skip the zeros that fill up a short phase.
  const auto kernel = std::span(node.input(1).shape()).subspan(1, rank);
  if (node.type().element != DataType::float32 || !std::ranges::all_of(kernel, &Dim::is_constant)) return {};

  const Index groups = node.attributes.integer("groups");
  const Expr weights = phase_weights(rewriter[node.input(1)], sliding.strides, groups);
  Dims reach;
  for (Index axis = 0; axis < rank; ++axis) reach.push_back(weights.dim(axis + 1) - 1);
  Attributes attributes = Sliding{ones, ones, reach, reach}.attributes();
  attributes.set_int("groups", groups);
  Ints full_phases;
  for (Index axis = 0; axis < rank; ++axis) {
    full_phases.push_back((kernel[axis].constant() - 1) % sliding.strides[axis] + 1);
  }
  if (full_phases != sliding.strides)
    attributes.set_ints("phases", sliding.strides).set_ints("full_phases", full_phases);
  const Expr phases = emit(rewriter.graph(), Op::Conv, {rewriter[node.input(0)], weights}, attributes);
  const Expr full = interleave(phases, sliding.strides, groups, node.result().dim(-1));

  Dims before(rank + 2);
  Dims after(rank + 2);
  for (Index axis = 1; axis <= rank; ++axis) {
    before[axis] = -sliding.before[axis - 1];
    after[axis] = node.result().dim(axis) - full.dim(axis) - before[axis];
  }
  return reshape(pad(full, before, after), node.type().shape);
}

}  // namespace

GraphPtr split_phases(const Graph& graph) { return rewrite_values(graph, split_node); }

}  // namespace propfan::cpu
