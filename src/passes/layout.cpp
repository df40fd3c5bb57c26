// Follows strides through movement nodes.
#include "passes/layout.h"

#include <algorithm>
#include <utility>

#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

std::optional<Dim> exact_quotient(const Dim& a, const Dim& b) {
  if (a == b) return Dim(1);
  Dim quotient = floor_div(a, b);
  if (a == 0 || quotient * b != a) return std::nullopt;
  return quotient;
}

}  // namespace

Layout::Layout(const Dims& shape, const Dims& strides, Dim offset) : axes_(shape.size()), offset_(std::move(offset)) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) axes_[axis].push_back({shape[axis], strides[axis]});
  }
}

bool Layout::can_follow(Expr x) {
  return x.is(Op::Reshape) || x.is(Op::Transpose) || x.is(Op::Broadcast) || x.is(Op::Slice);
}

bool Layout::follow(const Node& node) {
  switch (node.op) {
    case Op::Reshape:
      return reshape(node.type().shape);
    case Op::Transpose:
      axes_ = permuted(axes_, node.attributes.ints("permutation"));
      return true;
    case Op::Broadcast:
      return broadcast(node.input(0).shape(), node.type().shape);
    case Op::Slice:
      return slice(node);
    default:
      return false;
  }
}

std::optional<Dims> Layout::strides() const {
  Dims strides;
  for (const Runs& runs : axes_) {
    if (runs.size() > 1) return std::nullopt;
    strides.push_back(runs.empty() ? Dim(0) : runs[0].stride);
  }
  return strides;
}

bool Layout::is_contiguous() const {
  Runs runs = all_runs();
  while (merge_last(runs)) {
  }
  return runs.empty() || (runs.size() == 1 && runs[0].stride == 1);
}

bool Layout::merge_last(Runs& runs) {
  if (runs.size() < 2) return false;
  const Run inner = runs.back();
  Run& outer = runs[runs.size() - 2];
  if (outer.stride != inner.size * inner.stride) return false;
  outer = {outer.size * inner.size, inner.stride};
  runs.pop_back();
  return true;
}

Layout::Runs Layout::all_runs() const {
  Runs all;
  for (const Runs& runs : axes_) all.insert(all.end(), runs.begin(), runs.end());
  return all;
}

Layout::Runs Layout::merged_runs() const {
  Runs merged;
  for (const Run& run : all_runs()) {
    merged.push_back(run);
    merge_last(merged);
  }
  return merged;
}

bool Layout::reshape(const Dims& shape) {
  Runs rest = all_runs();
  axes_.assign(shape.size(), {});
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    Runs& taken = axes_[axis];
    const auto take = [&](const Run& run) {
      if (!taken.empty() && run.stride == taken[0].size * taken[0].stride) {
        taken[0].size = taken[0].size * run.size;
      } else {
        taken.insert(taken.begin(), run);
      }
    };
    for (Dim missing = shape[axis]; missing != 1;) {
      if (rest.empty()) return false;
      const Run last = rest.back();
      if (const auto times = exact_quotient(missing, last.size)) {
        take(last);
        rest.pop_back();
        missing = *times;
      } else if (const auto left = exact_quotient(last.size, missing)) {
        take({missing, last.stride});
        rest.back() = {*left, last.stride * missing};
        missing = 1;
      } else if (!merge_last(rest)) {
        return false;
      }
    }
  }
  return rest.empty();
}

bool Layout::slice(const Node& node) {
  const Dims& starts = node.attributes.dims("starts");
  const Ints& steps = node.attributes.ints("steps");
  for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
    const Dim& size = node.type().shape[axis];
    if (starts[axis] == 0 && steps[axis] == 1 && size == node.input(0).shape()[axis]) continue;
    if (axes_[axis].size() > 1) return false;
    const Dim stride = axes_[axis].empty() ? Dim(0) : axes_[axis][0].stride;
    offset_ = offset_ + starts[axis] * stride;
    axes_[axis].clear();
    if (size != 1) axes_[axis].push_back({size, stride * steps[axis]});
  }
  return true;
}

bool Layout::broadcast(const Dims& from, const Dims& to) {
  for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
    if (from[axis] == to[axis]) continue;
    if (axes_[axis].size() > 1) return false;
    const Dim stride = axes_[axis].empty() ? Dim(0) : select(equal(from[axis], 1), 0, axes_[axis][0].stride);
    axes_[axis].clear();
    if (to[axis] != 1) axes_[axis].push_back({to[axis], stride});
  }
  return true;
}

bool expands(Expr x) {
  if (!x.is(Op::Broadcast)) return false;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x->input(0).dim(axis) == 1 && x.dim(axis) != 1) return true;
  }
  return false;
}

std::optional<Origin> origin_of(Expr x, bool through_broadcasts) {
  Exprs chain;
  while (x.is(Op::Reshape) || x.is(Op::Transpose) || is_float_cast(x) || (through_broadcasts && x.is(Op::Broadcast))) {
    chain.push_back(std::exchange(x, x->input(0)));
  }
  Origin origin{x, Layout::dense(x.shape())};
  for (auto step = chain.rbegin(); step != chain.rend(); ++step) {
    if (step->is(Op::Map)) {
      origin.source = cast(origin.source, step->element());
    } else if (!origin.layout.follow(*step->node)) {
      return std::nullopt;
    }
  }
  return origin;
}

std::optional<Ints> memory_order(const Dims& shape, const Dims& strides) {
  Ints order;
  Ints left;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) left.push_back(static_cast<std::int64_t>(axis));
  }
  for (Dim extent = 1; !left.empty();) {
    const auto next = std::ranges::find_if(left, [&](std::int64_t axis) { return strides[axis] == extent; });
    if (next == left.end()) return std::nullopt;
    extent = extent * shape[*next];
    order.insert(order.begin(), *next);
    left.erase(next);
  }
  // An axis of size 1 can be anywhere, so it stays where it is.
  for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 1) order.insert(order.begin() + axis, axis);
  }
  return order;
}

Ints inverse(const Ints& permutation) {
  Ints result(permutation.size());
  for (std::int64_t axis = 0; axis < std::ssize(permutation); ++axis) result[permutation[axis]] = axis;
  return result;
}

}  // namespace propfan::passes
