// Conversion between element types.
#include "onnx/ops/common.h"

namespace propfan::onnx {
namespace {

/// Rounds to a power of two by dropping the mantissa, after adding `carry` to it.
Expr to_power_of_two(Expr x, double carry) {
  constexpr double kExponentBits = 0x7f800000;
  const Expr wide = map(Scalar::abs, cast(x, DataType::float32));
  const Expr bits = map(Scalar::bit_and, bitcast(wide, DataType::int32) + carry, kExponentBits);
  return select(map(Scalar::is_nan, wide), wide, bitcast(bits, DataType::float32));
}

Expr convert_to(Call& call, DataType type) {
  Expr x = call.input(0);
  const bool saturate = call.flag("saturate", true);
  // The primitive rounds up to float8e8m0, which leaves a power of two as it is.
  const std::string mode = call.choice("round_mode", {"up", "down", "nearest"});
  if (type == DataType::float8e8m0 && mode != "up") x = to_power_of_two(x, mode == "nearest" ? 0x400000 : 0);
  return cast(x, type, saturate);
}

Expr cast_like(Call& call) {
  const DataType type = call.value(1).element();
  return convert_to(call, type != DataType::undefined ? type : call.input(1).element());
}

/// ONNX counts a boolean as a byte.
Expr reinterpret(Call& call) {
  const auto stored = [](DataType type) { return type == DataType::boolean ? DataType::uint8 : type; };
  const Expr x = call.input(0);
  const DataType type = call.data_type("to");
  return cast(bitcast(cast(x, stored(x.element())), stored(type)), type);
}

const Family family("Casts", [](Registry& registry) {
  registry.add("BitCast", 26, reinterpret);
  registry.add("Cast", 6, [](Call& call) { return convert_to(call, call.data_type("to")); });
  registry.add("CastLike", 15, cast_like);
});

}  // namespace
}  // namespace propfan::onnx
