// Activation functions, and Dropout.
#include "onnx/ops/common.h"

namespace propfan::onnx {
namespace {

/// For a formula of several steps, so that a 16-bit result is rounded once.
template <Expr (*formula)(Call&, Expr)>
Expr widened(Call& call) {
  const Expr x = call.input(0);
  return cast(formula(call, widen(x)), x.element());
}

Expr elu(Call& call, Expr x) { return select(x < 0, call.real("alpha", 1) * map(Scalar::expm1, x), x); }

Expr selu(Call& call, Expr x) {
  const double alpha = call.real("alpha", 1.67326319217681884765625);
  return call.real("gamma", 1.05070102214813232421875) * select(x > 0, x, alpha * map(Scalar::expm1, x));
}

Expr celu(Call& call, Expr x) {
  const double alpha = call.real("alpha", 1);
  return select(x > 0, x, alpha * map(Scalar::expm1, x / alpha));
}

Expr hard_sigmoid(Call& call, Expr x) { return clamp(x * call.real("alpha", 0.2) + call.real("beta", 0.5), 0, 1); }

Expr mish(Call& /*call*/, Expr x) { return x * map(Scalar::tanh, map(Scalar::softplus, x)); }

Expr softsign(Call& /*call*/, Expr x) { return x / (1 + map(Scalar::abs, x)); }

Expr swish(Call& call) {
  const Expr x = call.input(0);
  const double alpha = call.real("alpha", 1);
  return alpha == 1 ? map(Scalar::silu, x) : x * map(Scalar::sigmoid, x * alpha);
}

Expr gelu(Call& call) {
  return map(call.choice("approximate", {"none", "tanh"}) == "tanh" ? Scalar::gelu_tanh : Scalar::gelu, call.input(0));
}

Expr leaky_relu(Call& call) {
  const Expr x = call.input(0);
  return select(x < 0, x * call.real("alpha", 0.01), x);
}

Expr prelu(Call& call) {
  const Expr x = call.input(0);
  Expr slope = call.input(1);
  // Before opset 7, a vector held one slope for each channel.
  if (call.opset() < 7 && slope.rank() == 1 && x.rank() > 1) slope = along_axis(slope, 1, x.rank());
  return select(x < 0, x * broadcast_to(slope, x.shape()), x);
}

Expr thresholded_relu(Call& call) {
  const Expr x = call.input(0);
  return select(x > call.real("alpha", 1), x, scalar_like(x, 0));
}

Expr shrink(Call& call) {
  const Expr given = call.input(0);
  const Expr x = is_float(given.element()) ? given : cast(given, DataType::float64);
  const double limit = call.real("lambd", 0.5);
  const double bias = call.real("bias", 0);
  return cast(select(x < -limit, x + bias, select(x > limit, x - bias, scalar_like(x, 0))), given.element());
}

Exprs dropout(Call& call) {
  const Expr x = call.input(0);
  ir::Graph& graph = call.graph();
  // Before opset 12 there is no training mode to honour.
  for (const char* name : {"ratio", "is_test", "seed"}) call.ignore(name);
  const Expr training = call.has_input(2) ? call.scalar_input(2) : Expr{};
  if (!training || uniform_value(training) == 0) {
    return {x, broadcast_to(ir::scalar(graph, call.opset() < 10 ? x.element() : DataType::boolean, 1), x.shape())};
  }
  const Expr given = call.has_input(1) ? call.scalar_input(1) : ir::scalar(graph, DataType::float32, 0.5);
  const Expr ratio = select(training, cast(given, DataType::float32), ir::scalar(graph, DataType::float32, 0));
  const std::optional<double> seed = call.has("seed") ? std::optional<double>(call.integer("seed")) : std::nullopt;
  const Expr kept = random(graph, x.shape(), false, call.random_stream(seed)) >= ratio;
  const Expr wide = widen(x);
  return {cast(select(kept, wide / cast(1 - ratio, wide.element()), scalar_like(wide, 0)), x.element()), kept};
}

const Family family("Activations", [](Registry& registry) {
  registry.add("Celu", 12, widened<celu>);
  registry.add("Dropout", 1, dropout);
  registry.add("Elu", 1, widened<elu>);
  registry.add("Gelu", 20, gelu);
  registry.add("HardSigmoid", 1, widened<hard_sigmoid>);
  registry.add("HardSwish", 14, [](Call& call) { return map(Scalar::hard_swish, call.input(0)); });
  registry.add("LeakyRelu", 1, leaky_relu);
  registry.add("Mish", 18, widened<mish>);
  registry.add("PRelu", 1, prelu);
  registry.add("Relu", 1, [](Call& call) { return map(Scalar::relu, call.input(0)); });
  registry.add("Selu", 6, widened<selu>);
  registry.add("Shrink", 9, shrink);
  registry.add("Sigmoid", 1, [](Call& call) { return map(Scalar::sigmoid, call.input(0)); });
  registry.add("Softplus", 1, [](Call& call) { return map(Scalar::softplus, call.input(0)); });
  registry.add("Softsign", 1, widened<softsign>);
  registry.add("Swish", 24, swish);
  registry.add("ThresholdedRelu", 10, thresholded_relu);
});

}  // namespace
}  // namespace propfan::onnx
