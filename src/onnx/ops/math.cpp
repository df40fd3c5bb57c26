// Element-wise arithmetic, logic and comparison.
#include <limits>

#include "onnx/ops/common.h"

namespace propfan::onnx {
namespace {

template <Scalar op>
Expr unary(Call& call) {
  return map(op, call.input(0));
}

/// Before opset 7, the attribute `axis` said where the second operand lines up with the first.
Expr second_operand(Call& call) {
  const Expr b = call.input(1);
  call.ignore("broadcast");
  if (!call.has("axis")) return b;
  const int rank = call.input(0).rank();
  const int room = rank - call.axis("axis", std::nullopt, rank);
  if (b.rank() > room) invalid("an operand of rank {} does not fit at that axis of rank {}", b.rank(), rank);
  Dims shape = b.shape();
  shape.resize(room, 1);
  return reshape(b, shape);
}

template <Scalar op>
Expr binary(Call& call) {
  const Expr a = call.input(0);
  return map(op, a, second_operand(call));
}

template <Scalar op>
Expr mirrored(Call& call) {
  const Expr a = call.input(0);
  return map(op, second_operand(call), a);
}

template <Scalar op>
Expr variadic(Call& call) {
  Expr result = call.input(0);
  for (std::size_t i = 1; i < call.input_count(); ++i) result = map(op, result, call.input(i));
  return result;
}

Expr mean(Call& call) {
  Expr sum = widen(call.input(0));
  for (std::size_t i = 1; i < call.input_count(); ++i) sum = sum + widen(call.input(i));
  return cast(sum / static_cast<double>(call.input_count()), call.input(0).element());
}

Expr power(Call& call) {
  const Expr base = call.input(0);
  const Expr exponent = second_operand(call);
  const DataType a = base.element();
  const DataType b = exponent.element();
  DataType common = is_float(a) ? compute_type(a) : is_float(b) ? DataType::float64 : DataType::int64;
  if (a == b) common = a;
  return cast(map(Scalar::pow, cast(base, common), cast(exponent, common)), a);
}

Expr modulo(Call& call) { return map(call.flag("fmod") ? Scalar::fmod : Scalar::mod, call.inputs()); }

Expr bit_shift(Call& call) {
  if (!call.has("direction")) invalid("attribute 'direction' is required");
  const bool left = call.choice("direction", {"LEFT", "RIGHT"}) == "LEFT";
  return map(left ? Scalar::shift_left : Scalar::shift_right, call.inputs());
}

Expr is_infinite(Call& call) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Expr x = widen(call.input(0));
  const bool negative = call.flag("detect_negative", true);
  const bool positive = call.flag("detect_positive", true);
  if (negative && positive) return map(Scalar::equal, map(Scalar::abs, x), kInfinity);
  if (negative || positive) return map(Scalar::equal, x, positive ? kInfinity : -kInfinity);
  return broadcast_to(ir::scalar(call.graph(), DataType::boolean, 0), x.shape());
}

Expr clip(Call& call) {
  Expr x = call.input(0);
  const bool has_defaults = call.opset() >= 6 && call.opset() < 11 && !is_half(x.element());
  const auto bound = [&](std::size_t index, const char* name) {
    const double largest = std::numeric_limits<float>::max();
    if (call.has(name) || has_defaults) return scalar_like(x, call.real(name, index == 1 ? -largest : largest));
    return call.has_input(index) ? call.scalar_input(index) : Expr{};
  };
  if (const Expr low = bound(1, "min")) x = map(Scalar::max, x, low);
  if (const Expr high = bound(2, "max")) x = map(Scalar::min, x, high);
  return x;
}

const Family arithmetic("Arithmetic", [](Registry& registry) {
  registry.add("Abs", 1, unary<Scalar::abs>);
  registry.add("Acos", 7, unary<Scalar::acos>);
  registry.add("Acosh", 9, unary<Scalar::acosh>);
  registry.add("Add", 1, binary<Scalar::add>);
  registry.add("Asin", 7, unary<Scalar::asin>);
  registry.add("Asinh", 9, unary<Scalar::asinh>);
  registry.add("Atan", 7, unary<Scalar::atan>);
  registry.add("Atanh", 9, unary<Scalar::atanh>);
  registry.add("Ceil", 1, unary<Scalar::ceil>);
  registry.add("Clip", 1, clip);
  registry.add("Cos", 7, unary<Scalar::cos>);
  registry.add("Cosh", 9, unary<Scalar::cosh>);
  registry.add("Div", 1, binary<Scalar::div>);
  registry.add("Erf", 9, [](Call& call) {
    const Expr x = call.input(0);
    return cast(map(Scalar::erf, is_float(x.element()) ? x : cast(x, DataType::float32)), x.element());
  });
  registry.add("Exp", 1, unary<Scalar::exp>);
  registry.add("Floor", 1, unary<Scalar::floor>);
  registry.add("Log", 1, unary<Scalar::log>);
  registry.add("Max", 1, variadic<Scalar::max>);
  registry.add("Mean", 1, mean);
  registry.add("Min", 1, variadic<Scalar::min>);
  registry.add("Mod", 10, modulo);
  registry.add("Mul", 1, binary<Scalar::mul>);
  registry.add("Neg", 1, unary<Scalar::neg>);
  registry.add("Pow", 1, power);
  registry.add("Reciprocal", 1, [](Call& call) { return 1 / call.input(0); });
  registry.add("Round", 11, unary<Scalar::round>);
  registry.add("Sign", 9, unary<Scalar::sign>);
  registry.add("Sin", 7, unary<Scalar::sin>);
  registry.add("Sinh", 9, unary<Scalar::sinh>);
  registry.add("Sqrt", 1, unary<Scalar::sqrt>);
  registry.add("Sub", 1, binary<Scalar::sub>);
  registry.add("Sum", 1, variadic<Scalar::add>);
  registry.add("Tan", 7, unary<Scalar::tan>);
  registry.add("Tanh", 1, unary<Scalar::tanh>);
});

const Family logic("Logic and comparison", [](Registry& registry) {
  registry.add("And", 1, binary<Scalar::bit_and>);
  registry.add("BitShift", 11, bit_shift);
  registry.add("BitwiseAnd", 18, binary<Scalar::bit_and>);
  registry.add("BitwiseNot", 18, unary<Scalar::bit_not>);
  registry.add("BitwiseOr", 18, binary<Scalar::bit_or>);
  registry.add("BitwiseXor", 18, binary<Scalar::bit_xor>);
  registry.add("Equal", 1, binary<Scalar::equal>);
  registry.add("Greater", 1, mirrored<Scalar::less>);
  registry.add("GreaterOrEqual", 12, mirrored<Scalar::less_equal>);
  registry.add("IsInf", 10, is_infinite);
  registry.add("IsNaN", 9, unary<Scalar::is_nan>);
  registry.add("Less", 1, binary<Scalar::less>);
  registry.add("LessOrEqual", 12, binary<Scalar::less_equal>);
  registry.add("Not", 1, unary<Scalar::logical_not>);
  registry.add("Or", 1, binary<Scalar::bit_or>);
  registry.add("Where", 9, [](Call& call) { return map(Scalar::select, call.inputs()); });
  registry.add("Xor", 1, binary<Scalar::bit_xor>);
});

}  // namespace
}  // namespace propfan::onnx
