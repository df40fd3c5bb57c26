// Finds the linear function behind Iotas, constants that count, and arithmetic and movement on them.
#include "passes/simplify/affine.h"

#include <algorithm>

#include "core/types.h"
#include "passes/layout.h"
#include "passes/match.h"

namespace propfan::passes {

using namespace ir;

namespace {

/// How many nodes one question may visit.
constexpr int most_visits = 64;
constexpr std::int64_t largest_constant = 1 << 16;
/// Sums and products of numbers below this cannot wrap.
constexpr std::int64_t largest_number = std::int64_t{1} << 30;

Affine scaled(Affine a, const Dim& factor) {
  for (Dim& step : a.steps) step = step * factor;
  a.offset = a.offset * factor;
  return a;
}

Affine sum(Affine a, const Affine& b) {
  for (std::size_t axis = 0; axis < a.steps.size(); ++axis) a.steps[axis] = a.steps[axis] + b.steps[axis];
  a.offset = a.offset + b.offset;
  return a;
}

std::optional<Affine> fit(const Dims& values, const Shape& shape) {
  if (values.empty()) return std::nullopt;
  Affine found{Dims(shape.size()), values[0]};
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    if (shape[axis] == 1) continue;
    found.steps[axis] = values[stride] - values[0];
    for (std::int64_t i = stride; i < stride * shape[axis]; ++i) {
      if (values[i] != values[i - stride] + found.steps[axis]) return std::nullopt;
    }
  }
  return found;
}

class Finder {
 public:
  std::optional<Affine> find(Expr x) {
    if (--visits_ < 0 || (x.element() != DataType::int64 && x.element() != DataType::int32)) return std::nullopt;
    std::optional<Affine> found = x.is(Op::Map) ? of_map(x) : Layout::can_follow(x) ? of_movement(x) : of_leaf(x);
    const auto is_moderate = [](const Dim& dim) {
      return dim.is_constant() ? dim.constant() < largest_number && dim.constant() > -largest_number
                               : dim.known_divisor() < largest_number;
    };
    return found && is_moderate(found->offset) && std::ranges::all_of(found->steps, is_moderate) ? found : std::nullopt;
  }

 private:
  static std::optional<Affine> of_leaf(Expr x) {
    if (x.is(Op::Iota)) return Affine{{x.dim(0) == 1 ? 0 : 1}, 0};
    if (x.is(Op::Dims)) return fit(x->attributes.dims("values"), x->attributes.ints("shape"));
    const Tensor* tensor = tensor_of(x);
    if (!tensor || tensor->size() > largest_constant) return std::nullopt;
    return fit(to_dims(to_integers(*tensor)), tensor->shape());
  }

  std::optional<Affine> of_movement(Expr x) {
    const std::optional<Affine> source = find(x->input(0));
    if (!source) return std::nullopt;
    Layout layout(x->input(0).shape(), source->steps, source->offset);
    const std::optional<Dims> steps = layout.follow(*x.node) ? layout.strides() : std::nullopt;
    return steps ? std::optional(Affine{*steps, layout.offset()}) : std::nullopt;
  }

  std::optional<Affine> of_map(Expr x) {
    if (x.element() != DataType::int64) return std::nullopt;  // anything narrower may wrap
    if (x.is(Scalar::cast)) return find(x->input(0));
    if (!x.is(Scalar::add) && !x.is(Scalar::sub) && !x.is(Scalar::mul)) return std::nullopt;
    const std::optional<Affine> a = find(x->input(0));
    const std::optional<Affine> b = a ? find(x->input(1)) : std::nullopt;
    if (!b) return std::nullopt;
    if (!x.is(Scalar::mul)) return sum(*a, scaled(*b, x.is(Scalar::sub) ? -1 : 1));
    if (b->is_uniform()) return scaled(*a, b->offset);
    return a->is_uniform() ? std::optional(scaled(*b, a->offset)) : std::nullopt;
  }

  int visits_ = most_visits;
};

}  // namespace

bool Affine::is_uniform() const { return std::ranges::count(steps, Dim(0)) == std::ssize(steps); }

bool Affine::is_at_least(const Dims& shape, const Dim& bound) const {
  Dim lowest = offset;
  for (std::size_t axis = 0; axis < steps.size(); ++axis) {
    if (steps[axis].lower() >= 0) continue;
    if (steps[axis].upper() > 0) return false;
    lowest = lowest + steps[axis] * (shape[axis] - 1);
  }
  return less_equal(bound, lowest) == 1;
}

bool Affine::is_below(const Dims& shape, const Dim& bound) const {
  return scaled(*this, -1).is_at_least(shape, 1 - bound);
}

std::optional<Affine> affine_of(Expr x) { return Finder().find(x); }

std::optional<Affine> margin_of(Expr comparison) {
  if (!comparison.is(Scalar::less) && !comparison.is(Scalar::less_equal)) return std::nullopt;
  const std::optional<Affine> a = affine_of(comparison->input(0));
  const std::optional<Affine> b = a ? affine_of(comparison->input(1)) : std::nullopt;
  if (!b) return std::nullopt;
  Affine margin = sum(*b, scaled(*a, -1));
  if (comparison.is(Scalar::less)) margin.offset = margin.offset - 1;
  return margin;
}

}  // namespace propfan::passes
