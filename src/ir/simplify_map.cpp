// Local simplification of Map nodes. Every rule keeps each element's value, except for the sign of a zero.
#include <algorithm>

#include "core/types.h"
#include "ir/build.h"
#include "ir/simplify.h"

namespace propfan::ir {
namespace {

/// Whether `wide` holds every value of `narrow`.
bool holds_all_of(DataType wide, DataType narrow) {
  if (narrow == DataType::boolean)
    return is_integer(wide) ? bit_width(wide) > 1 : is_float(wide) && bit_width(wide) > 8;
  if (is_float(wide) && is_float(narrow)) return bit_width(wide) >= 32 && bit_width(wide) > bit_width(narrow);
  if (!is_integer(wide) || !is_integer(narrow)) return false;
  return bit_width(wide) > bit_width(narrow) && (is_signed_integer(wide) || !is_signed_integer(narrow));
}

Expr simplify_cast(const Proposal& node) {
  const Expr x = node.inputs[0];
  const DataType type = node.type.element;
  if (x.element() == type) return x;
  const bool saturate = !node.attributes.has("saturate") || node.attributes.flag("saturate");
  const bool is_numeric = type != DataType::string && x.element() != DataType::string;
  if (x.is(Op::Constant) && is_numeric && product(x.shape()) == 1) {
    const Tensor& value = x->attributes.tensor("value");
    const Tensor result(type, value.shape());
    convert(value.data(), value.type(), result.data(), type, 1, saturate);
    return constant(node.graph, result);
  }
  // A saturating cast to a narrow float changes infinities even on the way back.
  const bool is_narrow_float = is_float(type) && bit_width(type) <= 8;
  if (x.is(Scalar::cast) && is_numeric && !is_narrow_float && holds_all_of(x.element(), x->inputs[0].element())) {
    return cast(x->inputs[0], type, saturate);
  }
  return {};
}

Expr drop_identity(Scalar op, const Proposal& node) {
  const Exprs& x = node.inputs;
  if (op == Scalar::select) {
    if (const std::optional<double> condition = uniform_value(x[0])) return x[*condition != 0 ? 1 : 2];
    if (x[0].is(Scalar::logical_not)) return select(x[0]->inputs[0], x[2], x[1]);
    return x[1] == x[2] ? x[1] : Expr{};
  }
  if ((op == Scalar::logical_not || op == Scalar::neg) && x[0].is(op)) return x[0]->inputs[0];
  if (x.size() != 2) return {};
  const bool boolean = node.type.element == DataType::boolean;
  for (std::size_t side = is_commutative(op) ? 0 : 1; side < 2; ++side) {
    const std::optional<double> number = uniform_value(x[side]);
    if (!number) continue;
    const Expr other = x[1 - side];
    if ((op == Scalar::add || op == Scalar::sub || op == Scalar::bit_or) && *number == 0) return other;
    if ((op == Scalar::mul || op == Scalar::div || op == Scalar::pow) && *number == 1) return other;
    if (boolean && op == Scalar::bit_and) return *number != 0 ? other : x[side];
    if (boolean && op == Scalar::bit_or) return x[side];
  }
  return {};
}

/// Computes an axis once if no operand varies along it.
Expr hoist_broadcast(const Proposal& node) {
  if (!std::ranges::all_of(node.inputs, [](Expr x) { return x.is(Op::Broadcast); })) return {};
  Dims shape = node.type.shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (std::ranges::all_of(node.inputs, [&](Expr x) { return unbroadcast(x).shape()[axis] == 1; })) shape[axis] = 1;
  }
  if (shape == node.type.shape) return {};
  Exprs operands;
  for (const Expr& x : node.inputs) operands.push_back(broadcast_to(unbroadcast(x), shape));
  return broadcast_to(emit(node.graph, Op::Map, operands, node.attributes), node.type.shape);
}

}  // namespace

Expr simplify_map(const Proposal& node) {
  const Scalar op = find_scalar(node.attributes.text("op")).value_or(Scalar{});
  const Expr simpler = op == Scalar::cast ? simplify_cast(node) : drop_identity(op, node);
  if (simpler && simpler.type() == node.type) return simpler;
  // An index that is broadcast to nothing is never checked.
  return op == Scalar::check_index ? Expr{} : hoist_broadcast(node);
}

}  // namespace propfan::ir
