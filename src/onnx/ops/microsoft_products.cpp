// The products, convolutions and pools into which ONNX Runtime's optimisers fuse an activation or a layout.
#include "onnx/ops/microsoft.h"

namespace propfan::onnx {
namespace {

AttributeDefs convolution_attributes(Call& call) {
  return take_attributes(call, {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"});
}

/// One of ONNX's activations, by its name; an empty one is none.
Expr activate(const Call& call, const std::string& name, Expr x, AttributeDefs attributes) {
  if (name.empty()) return x;
  return lower_as(call, name, {x}, std::move(attributes), name == "Clip" ? 6 : 21);
}

Expr fused_conv(Call& call) {
  const std::string activation =
      call.choice("activation", {"", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"});
  const std::vector<double> values = call.reals("activation_params");
  std::vector<std::string> names;
  if (activation == "Clip") names = {"min", "max"};
  if (activation == "HardSigmoid") names = {"alpha", "beta"};
  if (activation == "LeakyRelu") names = {"alpha"};
  if (!names.empty() && values.size() != names.size()) {
    invalid("{} takes {} activation_params, but there are {}", activation, names.size(), values.size());
  }
  AttributeDefs attributes;
  for (std::size_t i = 0; i < names.size(); ++i) attributes.push_back({names[i], values[i]});

  const Expr y =
      lower_as(call, "Conv", {call.input(0), call.input(1), call.optional_input(2)}, convolution_attributes(call));
  return activate(call, activation, plus_optional(y, call.optional_input(3)), attributes);
}

Expr fused_gemm(Call& call) {
  const std::string activation =
      call.choice("activation", {"", "Elu", "HardSigmoid", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh",
                                 "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"});
  AttributeDefs attributes = take_attributes(call, {"activation_alpha", "activation_beta", "activation_gamma"});
  for (AttributeDef& attribute : attributes) attribute.name.erase(0, attribute.name.find('_') + 1);
  const Expr y = lower_as(call, "Gemm", {call.input(0), call.input(1), call.optional_input(2)},
                          take_attributes(call, {"alpha", "beta", "transA", "transB"}));
  return activate(call, activation, y, attributes);
}

Expr fused_matmul(Call& call) {
  const auto operand = [&](std::size_t index, std::string_view flip, std::string_view batch_second) {
    Expr x = call.input(index);
    if (call.flag(batch_second)) x = move_axis(x, 0, -2);
    return call.flag(flip) && x.rank() > 1 ? move_axis(x, -1, -2) : x;
  };
  const Expr a = operand(0, "transA", "transBatchA");
  return matmul(a, operand(1, "transB", "transBatchB")) * call.real("alpha", 1);
}

Expr gemm_fast_gelu(Call& call) {
  return map(Scalar::gelu_tanh, plus_optional(matmul(call.input(0), call.input(1)), call.optional_input(2)));
}

/// The weights have their channels last too, although the schema's text says otherwise.
Expr nhwc_conv(Call& call) {
  const Exprs inputs{channels_first(call.input(0)), channels_first(call.input(1)), call.optional_input(2)};
  return channels_last(lower_as(call, "Conv", inputs, convolution_attributes(call)));
}

Expr nhwc_max_pool(Call& call) {
  const AttributeDefs attributes =
      take_attributes(call, {"auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "strides"});
  return channels_last(lower_as(call, "MaxPool", {channels_first(call.input(0))}, attributes));
}

const Family family("ONNX Runtime's fused products", [](Registry& registry) {
  registry.add("com.microsoft.FusedConv", 1, with_inputs<4, fused_conv>);
  registry.add("com.microsoft.FusedGemm", 1, with_inputs<3, fused_gemm>);
  registry.add("com.microsoft.FusedMatMul", 1, with_inputs<2, fused_matmul>);
  registry.add("com.microsoft.GemmFastGelu", 1, with_inputs<3, gemm_fast_gelu>);
  registry.add("com.microsoft.NhwcConv", 1, with_inputs<3, nhwc_conv>);
  registry.add("com.microsoft.NhwcMaxPool", 1, with_inputs<1, nhwc_max_pool>);
  registry.add("com.microsoft.TransposeMatMul", 1, with_inputs<2, fused_matmul>);
});

}  // namespace
}  // namespace propfan::onnx
