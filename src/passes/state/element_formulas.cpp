// Follows a position back through movement and arithmetic.
#include "passes/state/element_formulas.h"

#include <algorithm>
#include <cmath>

#include "ir/build.h"
#include "ir/float_sizes.h"
#include "passes/match.h"
#include "passes/recognise/causal_mask.h"
#include "passes/simplify/affine.h"

namespace propfan::passes {

using namespace ir;

namespace {

bool is_wide_integer(Expr x) { return x.element() == DataType::int64 || x.element() == DataType::int32; }

std::optional<Dims> before_reshape(Expr x, const Dims& position) {
  const Dims& from = x->input(0).shape();
  Dims result(from.size());
  // Each axis of the operand must be a run of whole axes of the result.
  std::size_t axis = position.size();
  for (std::size_t i = from.size(); i-- > 0;) {
    for (Dim extent = 1; extent != from[i]; extent = extent * x.shape()[axis]) {
      if (axis-- == 0) return std::nullopt;
      if (x.shape()[axis] != 1) result[i] = result[i] + (position[axis] * extent);
    }
  }
  return result;
}

/// The position in the operand of a node that only moves elements.
std::optional<Dims> source_position(Expr x, const Dims& position) {
  if (x.is(Op::Reshape)) return before_reshape(x, position);
  if (!x.is(Op::Transpose) && !x.is(Op::Broadcast) && !x.is(Op::Slice)) return std::nullopt;
  Dims result = position;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.is(Op::Transpose)) {
      result[x->attributes.ints("permutation")[axis]] = position[axis];
    } else if (x.is(Op::Slice)) {
      result[axis] = x->attributes.dims("starts")[axis] + (position[axis] * x->attributes.ints("steps")[axis]);
    } else if (x->input(0).dim(axis) == 1) {
      result[axis] = 0;
    } else if (x->input(0).dim(axis) != x.dim(axis)) {
      return std::nullopt;
    }
  }
  return result;
}

}  // namespace

Dim wrapped_index(const Dim& index, const Dim& size) { return select(less(index, 0), index + size, index); }

Dim offset_of(const Dims& position, const Dims& shape) {
  Dim offset;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) offset = (offset * shape[axis]) + position[axis];
  return offset;
}

std::optional<int> summed_input(Expr x, const Dim& batch) {
  if (!is_wide_integer(x) || x.rank() == 0 || x.dim(0) != batch || product(x.shape()) != batch) return std::nullopt;
  if (x.is(Op::Reduce) && x->attributes.text("op") == "add") x = x->input(0);
  if (x.is(Scalar::cast) && x->input(0).element() != DataType::boolean) x = x->input(0);
  if (!x.is(Op::Input) || !is_wide_integer(x) || x.dim(0) != batch) return std::nullopt;
  return static_cast<int>(x->attributes.integer("index"));
}

std::optional<Dim> ElementFormulas::integer(Expr x, const Dims& position) {
  if (--visits_ < 0 || (!is_wide_integer(x) && x.element() != DataType::boolean)) return std::nullopt;
  if (const std::optional<int> input = summed_input(x, batch_)) {
    return batch_ == 1 || position[0] == sequence_ ? std::optional(row_sum_(*input)) : std::nullopt;
  }
  if (x.is(Op::Map)) return of_map(x, position);
  if (x.is(Op::Input)) {
    if (is_wide_integer(x) && product(x.shape()) == 1)
      return row_sum_(static_cast<int>(x->attributes.integer("index")));
    return of_input(x, offset_of(position, x.shape()));
  }
  if (x.is(Op::Gather) && x->attributes.integer("axis") == 0 && product(x->input(0).shape()) == x->input(0).dim(0)) {
    const std::optional<Dim> index = integer(x->input(1), {position.begin(), position.begin() + x->input(1).rank()});
    return index ? of_input(x->input(0), *index) : std::nullopt;
  }
  if (!x->inputs.empty()) {
    const std::optional<Dims> source = source_position(x, position);
    return source ? integer(x->input(0), *source) : std::nullopt;
  }
  if (const std::optional<Dims> known = known_values(x); known && known->size() == 1) return known->front();
  const std::optional<Affine> affine = affine_of(x);
  if (!affine) return std::nullopt;
  Dim sum = affine->offset;
  for (std::size_t axis = 0; axis < position.size(); ++axis) sum = sum + (affine->steps[axis] * position[axis]);
  return sum;
}

std::optional<Dim> ElementFormulas::of_input(Expr x, const Dim& offset) const {
  x = without_reshapes(x);
  const bool is_flag = x.is(Scalar::cast) && x.element() == DataType::boolean;
  if (is_flag) x = without_reshapes(x->input(0));
  if (!x.is(Op::Input) || !is_wide_integer(x) || !element_) return std::nullopt;
  const std::optional<Dim> value = element_(static_cast<int>(x->attributes.integer("index")), offset);
  return value && is_flag ? 1 - equal(*value, 0) : value;
}

std::optional<Dim> ElementFormulas::of_map(Expr x, const Dims& position) {
  Dims operands;
  for (const Expr input : x->inputs) {
    const std::optional<Dim> operand = integer(input, position);
    if (x.is(Scalar::bit_and) && operand == 0) return 0;
    if (operand) operands.push_back(*operand);
  }
  if (operands.size() != x->inputs.size()) return std::nullopt;
  if (x.is(Scalar::check_index)) return wrapped_index(operands[0], operands[1]);
  return apply_to_dims(x->scalar, x.element(), operands);
}

std::optional<double> ElementFormulas::mask(Expr x, const Dims& position) {
  if (--visits_ < 0) return std::nullopt;
  if (const std::optional<double> number = uniform_value(x)) {
    return *number == 0 || is_masking(*number, x.element()) ? number : std::nullopt;
  }
  if (is_float_cast(x)) return mask(x->input(0), position);
  if (x.is(Scalar::select)) {
    const std::optional<Dim> condition = integer(x->input(0), position);
    if (!condition || !condition->is_constant()) return std::nullopt;
    return mask(x->input(*condition != 0 ? 1 : 2), position);
  }
  if (x.is(Scalar::add)) {
    // Masks hold no NaN and no positive infinity, so minus infinity absorbs whatever is added to it.
    const std::optional<double> a = mask(x->input(0), position);
    const std::optional<double> b = mask(x->input(1), position);
    if (a == -HUGE_VAL || b == -HUGE_VAL) return -HUGE_VAL;
    return a && b ? std::optional(*a + *b) : std::nullopt;
  }
  const std::optional<Dims> source = source_position(x, position);
  return source ? mask(x->input(0), *source) : std::nullopt;
}

}  // namespace propfan::passes
