// ONNX Runtime's operators on 8-bit codes. Most take each tensor as three inputs: its codes, its scale and its zero
// point.
#include "onnx/ops/codes.h"
#include "onnx/ops/microsoft.h"

namespace propfan::onnx {
namespace {

Expr optional_scalar(const Call& call, std::size_t index) {
  return call.has_input(index) ? call.scalar_input(index) : Expr{};
}

Expr decoded(const Call& call, std::size_t first) {
  return Quantised{call.input(first), call.scalar_input(first + 1), optional_scalar(call, first + 2)}.decoded();
}

/// By the scale in input `scale` and the zero point after it. Without one, the codes have the type of input 0.
Expr encoded(const Call& call, Expr x, std::size_t scale) {
  const Expr zero_point = optional_scalar(call, scale + 1);
  return encode(x / call.scalar_input(scale), zero_point, (zero_point ? zero_point : call.input(0)).element());
}

template <Scalar op>
Expr qlinear_binary(Call& call) {
  return encoded(call, map(op, decoded(call, 0), decoded(call, 3)), 6);
}

Expr qlinear_sigmoid(Call& call) { return encoded(call, map(Scalar::sigmoid, decoded(call, 0)), 3); }

Expr qlinear_leaky_relu(Call& call) {
  return encoded(call, lower_as(call, "LeakyRelu", {decoded(call, 0)}, take_attributes(call, {"alpha"})), 3);
}

Expr qlinear_softmax(Call& call) {
  const int opset = positive_integer(call, "opset") < 13 ? 12 : 13;
  const Expr y = lower_as(call, "Softmax", {decoded(call, 0)}, {{"axis", call.integer("axis", -1)}}, opset);
  // ONNX Runtime gives a probability of 1 a whole number of steps.
  return encode(y * map(Scalar::floor, 1 / call.scalar_input(3)), optional_scalar(call, 4), call.input(0).element());
}

Expr qlinear_where(Call& call) {
  const Expr y = select(call.input(0), decoded(call, 1), decoded(call, 4));
  return encode(y / call.scalar_input(7), optional_scalar(call, 8), call.input(1).element());
}

Expr qlinear_concat(Call& call) {
  Exprs parts;
  for (std::size_t first = 2; first < call.input_count(); first += 3) parts.push_back(decoded(call, first));
  if (parts.empty()) invalid("there is nothing to join");
  return encode(concat(parts, call.integer("axis")) / call.scalar_input(0), call.scalar_input(1),
                call.input(1).element());
}

Expr qlinear_average_pool(Call& call) {
  const bool is_last = call.flag("channels_last");
  const Expr x = is_last ? decoded(call, 0) : channels_last(decoded(call, 0));
  const Dims sizes = dims_between(x, 1, x.rank() - 1);
  const Ints kernel = call.ints("kernel_shape");
  const ir::Sliding sliding = apply_ceil_mode(call, read_sliding(call, sizes, kernel), sizes, kernel);
  // Unlike in AveragePool, the padding that ceil_mode adds counts too.
  const Expr y = call.flag("count_include_pad") ? window(x, "add", kernel, sliding) /
                                                      dim_scalar(call.graph(), product(to_dims(kernel)), x.element())
                                                : window(x, "mean", kernel, sliding);
  return encoded(call, is_last ? y : channels_first(y), 3);
}

Expr qlinear_global_average_pool(Call& call) {
  const Expr x = decoded(call, 0);
  const int first = call.flag("channels_last") ? 1 : 2;
  return encoded(call, reduce(x, axis_range(first, first + x.rank() - 2), "mean"), 3);
}

Expr qlinear_reduce_mean(Call& call) {
  return encoded(call,
                 lower_as(call, "ReduceMean", {decoded(call, 0)}, take_attributes(call, {"axes", "keepdims"}), 13), 3);
}

Expr qlinear_conv(Call& call) {
  if (call.flag("channels_last")) return requantised_convolution(call, call.input(0));
  return channels_first(requantised_convolution(call, channels_last(call.input(0))));
}

Expr qgemm(Call& call) {
  const auto factor = [&](std::size_t index, std::string_view flag) {
    return call.flag(flag) ? transpose(call.input(index, 2), {1, 0}) : call.input(index, 2);
  };
  const Expr a = factor(0, "transA");
  const Expr products = centred_product(a, parameter(call, 2), factor(3, "transB"), parameter(call, 5));
  const Expr sums = plus_optional(products, call.optional_input(6));
  const Expr result = cast(sums, DataType::float32) * (call.scalar_input(1) * call.input(4) * call.real("alpha", 1));
  return call.has_input(7) ? encoded(call, result, 7) : result;
}

Expr scaled_sums(Expr sums, Expr scale, Expr bias) {
  return plus_optional(cast(cast(sums, DataType::float32) * widen(scale), scale.element()), bias);
}

Expr matmul_integer_to_float(Call& call) {
  const Expr sums = centred_product(call.input(0), parameter(call, 4), call.input(1), parameter(call, 5));
  return scaled_sums(sums, call.input(2) * call.input(3), call.optional_input(6));
}

Expr dynamic_quantize_matmul(Call& call) {
  const Quantised a = quantise_to_range(call.input(0));
  const Expr sums = centred_product(a.codes, a.zero_point, call.input(1), parameter(call, 3));
  return scaled_sums(sums, a.scale * call.input(2), call.optional_input(4));
}

const Family family("ONNX Runtime's quantised operators", [](Registry& registry) {
  registry.add("com.microsoft.DynamicQuantizeMatMul", 1, with_inputs<5, dynamic_quantize_matmul>);
  registry.add("com.microsoft.MatMulIntegerToFloat", 1, with_inputs<7, matmul_integer_to_float>);
  registry.add("com.microsoft.QGemm", 1, with_inputs<9, qgemm>);
  registry.add("com.microsoft.QLinearAdd", 1, with_inputs<8, qlinear_binary<Scalar::add>>);
  registry.add("com.microsoft.QLinearAveragePool", 1, with_inputs<5, qlinear_average_pool>);
  registry.add("com.microsoft.QLinearConcat", 1, qlinear_concat);
  registry.add("com.microsoft.QLinearConv", 1, with_inputs<9, qlinear_conv>);
  registry.add("com.microsoft.QLinearGlobalAveragePool", 1, with_inputs<5, qlinear_global_average_pool>);
  registry.add("com.microsoft.QLinearLeakyRelu", 1, with_inputs<5, qlinear_leaky_relu>);
  registry.add("com.microsoft.QLinearMul", 1, with_inputs<8, qlinear_binary<Scalar::mul>>);
  registry.add("com.microsoft.QLinearReduceMean", 1, with_inputs<5, qlinear_reduce_mean>);
  registry.add("com.microsoft.QLinearSigmoid", 1, with_inputs<5, qlinear_sigmoid>);
  registry.add("com.microsoft.QLinearSoftmax", 1, with_inputs<5, qlinear_softmax>);
  registry.add("com.microsoft.QLinearWhere", 1, with_inputs<9, qlinear_where>);
});

}  // namespace
}  // namespace propfan::onnx
