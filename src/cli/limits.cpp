// Times a large copy and a large product.
#include "cli/limits.h"

#include <algorithm>

#include "cli/inputs.h"

namespace propfan::cli {
namespace {

bool is_gpu(const LoadOptions& options) { return options.device.value_or(Device::cpu()).kind == Device::Kind::cuda; }

Tensor random_matrix(std::int64_t rows, std::int64_t columns) {
  const Shape shape = {rows, columns};
  const Port port = {
      .name = "x", .type = DataType::float32, .shape = shape, .dim_names = {"", ""}, .range = {shape, shape, shape}};
  return seeded_inputs({port}).at("x").tensor();
}

/// The least time of the one layer that makes `y` from `x`, with no conversions.
double time_of(const std::string& op, const Tensor& x, const std::optional<Tensor>& weights, BuildOptions options) {
  Network network;
  std::vector<std::string> operands = {network.add_input("x", x.type(), x.shape())};
  if (weights) operands.push_back(network.add_constant("w", *weights));
  network.add_node(op, operands, {"y"});
  network.mark_output("y");
  if (options.precision == Precision::fp16) options.io["y"].type = DataType::float16;
  Context context = Engine::build(network.to_onnx(), options).make_context();
  const std::vector<LayerTime> times = context.profile({{"x", x}}, 3);
  return std::ranges::max(times, {}, [](const LayerTime& time) { return time.layer.operations; }).milliseconds;
}

}  // namespace

Limits::Limits(const LoadOptions& options, Precision precision) : precision_(precision) {
  static_cast<LoadOptions&>(options_) = options;
  const Tensor x(DataType::float32, {1 << 26});
  std::fill_n(x.data<float>(), x.size(), 1.0F);
  bytes_per_ms_ = 2 * static_cast<double>(x.bytes()) / time_of("Neg", x, std::nullopt, options_);
}

double Limits::operations_per_ms(DataType type) {
  // No engine in 8 bits can be built without scales.
  if (size_of(type) == 1) return 2 * operations_per_ms(DataType::float16);
  BuildOptions options = options_;
  if (size_of(type) == 2) options.precision = Precision::fp16;
  if (size_of(type) > 2 && precision_ == Precision::tf32) options.precision = Precision::tf32;
  double& rate = operations_per_ms_[options.precision];
  if (rate == 0) {
    const std::int64_t side = is_gpu(options) ? 4096 : 768;
    const Tensor matrix = random_matrix(side, side);
    rate = static_cast<double>(2 * side * side * side) / time_of("MatMul", matrix, matrix, options);
  }
  return rate;
}

Limits::Limit Limits::of(const Layer& layer) {
  const double moving = layer.bytes / bytes_per_ms_;
  const double computing = layer.operations > 0 ? layer.operations / operations_per_ms(layer.type) : 0;
  return {.milliseconds = std::max(moving, computing), .is_arithmetic = computing > moving};
}

}  // namespace propfan::cli
