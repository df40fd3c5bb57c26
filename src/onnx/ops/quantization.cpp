// Conversions between real and quantised values, and the products that work on quantised values.
#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

/// A scale or zero point, shaped to broadcast against `x`: one for all, one for each index of an axis, or one for each
/// block along it.
Expr spread(Call& call, std::size_t input, Expr x, std::string_view name) {
  const Expr parameter = call.input(input);
  const std::int64_t block = call.integer("block_size", 0);
  if (block < 0) invalid("block_size is {}; expected 0 or more", block);
  call.ignore("axis");
  const bool lacks_default_axis = !call.has("axis") && x.rank() < 2;
  if (product(parameter.shape()) == 1 || lacks_default_axis) return call.scalar_input(input);
  const int axis = call.axis("axis", 1, x.rank());
  if (block == 0) return along_axis(broadcast_to(call.input(input, 1), {x.dim(axis)}), axis, x.rank());

  Dims shape = x.shape();
  shape[axis] = ceil_div(x.dim(axis), block);
  const Expr blocks = unsqueeze(with_shape(call, parameter, shape, name), axis + 1);
  Dims repeated = blocks.shape();
  repeated[axis + 1] = block;
  shape[axis] = shape[axis] * block;
  return slice_axis(reshape(broadcast_to(blocks, repeated), shape), axis, 0, x.dim(axis));
}

/// Rounds `steps`, shifts them by the zero point if there is one, and saturates.
Expr encode(Expr steps, Expr zero_point, DataType type, bool saturate = true) {
  steps = widen(steps);
  if (is_integer(type)) steps = map(Scalar::round, steps);
  // The zero point of an 8-bit float is 0, and adding it would turn -0 into +0.
  if (zero_point && (is_integer(type) || bit_width(type) < 8)) steps = steps + cast(zero_point, steps.element());
  return is_integer(type) ? saturated(steps, type) : cast(steps, type, saturate);
}

/// `x` less its zero point, if there is one.
Expr centred(Expr x, Expr zero_point, DataType type) {
  return zero_point ? cast(x, type) - cast(zero_point, type) : cast(x, type);
}

/// A type attribute for which 0 means the default.
DataType type_or(Call& call, std::string_view name, DataType fallback) {
  return call.integer(name, 0) == 0 ? fallback : call.data_type(name);
}

Expr quantize(Call& call) {
  const Expr x = call.input(0);
  const Expr scale = spread(call, 1, x, "y_scale");
  const Expr zero_point = call.has_input(2) ? spread(call, 2, x, "y_zero_point") : Expr{};
  const DataType type = type_or(call, "output_dtype", zero_point ? zero_point.element() : DataType::uint8);
  if (zero_point && zero_point.element() != type) {
    invalid("output_dtype is {}, but the zero point is {}", type, zero_point.element());
  }
  const bool scale_sets_precision = is_half(scale.element()) || scale.element() == DataType::float32;
  const DataType precision = type_or(call, "precision", scale_sets_precision ? scale.element() : DataType::float32);
  const Expr steps = cast(widen(cast(x, precision)) / widen(cast(scale, precision)), precision);
  return encode(steps, zero_point, type, call.flag("saturate", true));
}

Expr dequantize(Call& call) {
  const Expr x = call.input(0);
  const Expr scale = spread(call, 1, x, "x_scale");
  const Expr zero_point = call.has_input(2) ? spread(call, 2, x, "x_zero_point") : Expr{};
  const DataType type = scale.element() == DataType::float8e8m0 ? DataType::float32 : scale.element();
  return cast(centred(x, zero_point, DataType::float32) * widen(scale), type_or(call, "output_dtype", type));
}

Exprs dynamic_quantize(Call& call) {
  const Expr x = call.input(0);
  const Expr low = map(Scalar::min, reduce(x, axis_range(0, x.rank()), "min", false), 0);
  const Expr high = map(Scalar::max, reduce(x, axis_range(0, x.rank()), "max", false), 0);
  const Expr scale = select(low < high, (high - low) / 255, scalar_like(x, 1));
  const Expr zero_point = encode(-low / scale, {}, DataType::uint8);
  return {encode(x / scale, zero_point, DataType::uint8), scale, zero_point};
}

/// A parameter of the left factor: a vector has one element for each row.
Expr per_row(Expr parameter, Expr a) {
  return parameter && parameter.rank() == 1 && a.rank() > 1 ? unsqueeze(parameter, 1) : parameter;
}

/// A parameter with one element broadcasts against any rank.
Expr parameter(const Call& call, std::size_t index) {
  const Expr value = call.optional_input(index);
  return value && product(value.shape()) == 1 ? reshape(value, {}) : value;
}

/// Integer products are exact; those of 8-bit floats are summed in float32.
Expr centred_product(Expr a, Expr a_zero, Expr b, Expr b_zero) {
  const DataType type = is_integer(a.element()) && is_integer(b.element()) ? DataType::int32 : DataType::float32;
  return matmul(centred(a, per_row(a_zero, a), type), centred(b, b_zero, type));
}

Expr matmul_integer(Call& call) {
  return centred_product(call.input(0), parameter(call, 2), call.input(1), parameter(call, 3));
}

Expr qlinear_matmul(Call& call) {
  const Expr a = call.input(0);
  const Expr sums = centred_product(a, parameter(call, 2), call.input(3), parameter(call, 5));
  const Expr scale = widen(per_row(parameter(call, 1), a)) * widen(parameter(call, 4)) / widen(parameter(call, 6));
  return encode(cast(sums, DataType::float32) * scale, parameter(call, 7), call.input(7).element());
}

/// The exact sums, with channels last. Padding comes after the zero point is taken off, so it stands for real 0.
Expr centred_convolution(Call& call, std::size_t weights_input, Expr x_zero, Expr weights_zero) {
  const Expr x = channels_last(centred(call.input(0), x_zero, DataType::int32));
  const Expr weights = call.input(weights_input, x.rank());
  if (weights_zero && weights_zero.rank() == 1) weights_zero = along_axis(weights_zero, 0, weights.rank());
  const ir::Sliding sliding = read_sliding(call, dims_between(x, 1, x.rank() - 1), read_kernel(call, weights_input));
  return conv(x, channels_last(centred(weights, weights_zero, DataType::int32)), sliding,
              positive_integer(call, "group", 1));
}

Expr conv_integer(Call& call) {
  const Expr x_zero = call.has_input(2) ? call.scalar_input(2) : Expr{};
  return channels_first(centred_convolution(call, 1, x_zero, parameter(call, 3)));
}

Expr qlinear_conv(Call& call) {
  Expr sums = centred_convolution(call, 3, call.scalar_input(2), parameter(call, 5));
  if (call.has_input(8)) sums = sums + with_shape(call, call.input(8), {sums.dim(-1)}, "B");
  const Expr scale = call.scalar_input(1) * parameter(call, 4) / call.scalar_input(6);
  return channels_first(encode(cast(sums, DataType::float32) * scale, call.scalar_input(7), call.input(7).element()));
}

// The rest are ONNX Runtime's. Most take each tensor as three inputs: its codes, its scale and its zero point.

Expr decoded(const Call& call, std::size_t first) {
  return centred(call.input(first), parameter(call, first + 2), DataType::float32) * call.scalar_input(first + 1);
}

/// By the scale in input `scale` and the zero point after it. Without one, the codes have the type of input 0.
Expr encoded(const Call& call, Expr x, std::size_t scale) {
  const Expr zero_point = parameter(call, scale + 1);
  return encode(x / call.scalar_input(scale), zero_point, (zero_point ? zero_point : call.input(0)).element());
}

Expr qlinear_leaky_relu(Call& call) {
  const Expr x = decoded(call, 0);
  return encoded(call, select(x < 0, x * call.real("alpha", 0.01F), x), 3);
}

Expr qlinear_global_average_pool(Call& call) {
  const Expr x = decoded(call, 0);
  const int first = call.flag("channels_last") ? 1 : 2;
  return encoded(call, reduce(x, axis_range(first, first + x.rank() - 2), "mean"), 3);
}

Expr qlinear_concat(Call& call) {
  Exprs parts;
  for (std::size_t first = 2; first < call.input_count(); first += 3) parts.push_back(decoded(call, first));
  return encoded(call, concat(parts, call.integer("axis")), 0);
}

Expr qgemm(Call& call) {
  const auto factor = [&](std::size_t index, std::string_view flag) {
    return call.flag(flag) ? transpose(call.input(index, 2), {1, 0}) : call.input(index, 2);
  };
  Expr sums = centred_product(factor(0, "transA"), parameter(call, 2), factor(3, "transB"), parameter(call, 5));
  if (call.has_input(6)) sums = sums + broadcast_to(call.input(6), sums.shape());
  const Expr result = cast(sums, DataType::float32) * (call.scalar_input(1) * call.input(4) * call.real("alpha", 1));
  return call.has_input(7) ? encoded(call, result, 7) : result;
}

Expr scaled_sums(Expr sums, Expr scale, Expr bias) {
  const Expr result = cast(cast(sums, DataType::float32) * widen(scale), scale.element());
  return bias ? result + bias : result;
}

Expr matmul_integer_to_float(Call& call) {
  const Expr sums = centred_product(call.input(0), parameter(call, 4), call.input(1), parameter(call, 5));
  return scaled_sums(sums, call.input(2) * call.input(3), call.optional_input(6));
}

Expr dynamic_quantize_matmul(Call& call) {
  const Exprs a = dynamic_quantize(call);
  const Expr sums = centred_product(a[0], a[2], call.input(1), parameter(call, 3));
  return scaled_sums(sums, a[1] * call.input(2), call.optional_input(4));
}

const Family microsoft_family("ONNX Runtime's quantised operators", [](Registry& registry) {
  registry.add("com.microsoft.DequantizeLinear", 1, dequantize);
  registry.add("com.microsoft.DynamicQuantizeMatMul", 1, dynamic_quantize_matmul);
  registry.add("com.microsoft.MatMulIntegerToFloat", 1, matmul_integer_to_float);
  registry.add("com.microsoft.QGemm", 1, qgemm);
  registry.add("com.microsoft.QLinearAdd", 1,
               [](Call& call) { return encoded(call, decoded(call, 0) + decoded(call, 3), 6); });
  registry.add("com.microsoft.QLinearConcat", 1, qlinear_concat);
  registry.add("com.microsoft.QLinearGlobalAveragePool", 1, qlinear_global_average_pool);
  registry.add("com.microsoft.QLinearLeakyRelu", 1, qlinear_leaky_relu);
  registry.add("com.microsoft.QLinearMul", 1,
               [](Call& call) { return encoded(call, decoded(call, 0) * decoded(call, 3), 6); });
  registry.add("com.microsoft.QLinearSigmoid", 1,
               [](Call& call) { return encoded(call, map(Scalar::sigmoid, decoded(call, 0)), 3); });
  registry.add("com.microsoft.QuantizeLinear", 1, quantize);
});

const Family family("Quantization", [](Registry& registry) {
  registry.add("ConvInteger", 10, conv_integer);
  registry.add("DequantizeLinear", 10, dequantize);
  registry.add("DynamicQuantizeLinear", 11, dynamic_quantize);
  registry.add("MatMulInteger", 10, matmul_integer);
  registry.add("QLinearConv", 10, qlinear_conv);
  registry.add("QLinearMatMul", 10, qlinear_matmul);
  registry.add("QuantizeLinear", 10, quantize);
});

}  // namespace
}  // namespace propfan::onnx
