// Matrix products and convolution.
#include <cmath>

#include "onnx/ops/common.h"

namespace propfan::onnx {
namespace {

Expr gemm(Call& call) {
  const auto operand = [&](std::size_t index, const char* transposed) {
    // ONNX Runtime takes a vector for one row, which is what a traced squeeze leaves of a batch of 1.
    const Expr x = index == 0 && call.input(0).rank() == 1 ? unsqueeze(call.input(0), 0) : call.input(index, 2);
    return call.flag(transposed) ? transpose(x, {1, 0}) : x;
  };
  const double alpha = call.real("alpha", 1);
  const double beta = call.real("beta", 1);
  call.ignore("broadcast");
  const Expr a = operand(0, "transA");
  const bool fractions = is_integer(a.element()) && (std::trunc(alpha) != alpha || std::trunc(beta) != beta);
  const auto scaled = [&](Expr x, double factor) {
    if (fractions) x = cast(x, DataType::float64);
    return factor == 1 ? x : x * factor;
  };
  Expr y = scaled(matmul(a, operand(1, "transB")), alpha);
  if (call.has_input(2) && beta != 0) y = y + broadcast_to(scaled(call.input(2), beta), y.shape());
  return cast(y, a.element());
}

Expr convolution(Call& call) {
  const Expr x = channels_last(call.input(0));
  const Expr weights = channels_last(call.input(1, x.rank()));
  Ints kernel;
  for (int axis = 2; axis < x.rank(); ++axis) kernel.push_back(call.static_size(1, axis));
  if (const Ints stated = call.ints("kernel_shape", kernel); stated != kernel) {
    invalid("attribute 'kernel_shape' is {}, but the weights have {}", to_string(stated), to_string(kernel));
  }
  const ir::Sliding sliding = read_sliding(call, dims_between(x, 1, x.rank() - 1), kernel);
  const Expr y = conv(x, weights, sliding, call.integer("group", 1));
  if (!call.has_input(2)) return channels_first(y);
  const Expr bias = call.input(2, 1);
  call.require(equal(bias.dim(0), y.dim(-1)), "the bias has {} values for {} channels", {bias.dim(0), y.dim(-1)});
  return channels_first(y + bias);
}

const Family family("Matrix products and convolution", [](Registry& registry) {
  registry.add("Conv", 1, convolution);
  registry.add("Gemm", 1, gemm);
  registry.add("MatMul", 1, [](Call& call) { return matmul(call.input(0), call.input(1)); });
});

}  // namespace
}  // namespace propfan::onnx
