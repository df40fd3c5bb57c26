// The plugins of TensorRT, mmdeploy and Model Optimizer that stand for layers.
#include <array>

#include "core/limits.h"
#include "onnx/ops/microsoft.h"
#include "onnx/ops/plugin.h"
#include "onnx/ops/sampling.h"

namespace propfan::onnx {
namespace {

/// No schema checks a plugin's inputs.
Expr floats(const Call& call, std::size_t index) {
  const Expr x = call.input(index);
  if (!is_float(x.element()) || bit_width(x.element()) < 16)
    invalid("input {} is {}; expected floats", index, x.element());
  return x;
}

Expr grid_sampler(Call& call) {
  Plugin plugin(call);
  floats(call, 0);
  floats(call, 1);
  const auto mode = [&](std::string_view name) {
    const std::int64_t number = plugin.integer(name, 0);
    if (number < 0 || number > 2) invalid("{} is {}; expected 0, 1 or 2", name, number);
    return number;
  };
  const Filter filter = std::array{Filter::linear, Filter::nearest, Filter::cubic}[mode("interpolation_mode")];
  const char* padding = std::array{"zeros", "border", "reflection"}[mode("padding_mode")];
  return sample_grid(call, filter, padding, plugin.flag("align_corners"));
}

Expr modulated_deform_conv(Call& call) {
  Plugin plugin(call);
  floats(call, 0);
  static_cast<void>(call.input(0, 4));
  const auto pair = [&](std::string_view name, std::int64_t least) {
    Ints numbers = plugin.pair(name, least);
    if (std::ranges::min(numbers) < least || std::ranges::max(numbers) > limits::window) {
      invalid("{} is {}; expected numbers from {} to {}", name, to_string(numbers), least, limits::window);
    }
    return numbers;
  };
  // The exporters and the plugins of mmdeploy and TensorRT have different names for these.
  const auto groups = [&](std::string_view name, std::string_view other) {
    return plugin.count(name, plugin.count(other, 1));
  };
  const Dims padding = to_dims(pair("padding", 0));
  return deform(call, {.weights = call.input(3, 4),
                       .offsets = floats(call, 1),
                       .bias = call.optional_input(4),
                       .mask = floats(call, 2),
                       .kernel = read_kernel(call, 3),
                       .sliding = {pair("stride", 1), pair("dilation", 1), padding, padding},
                       .groups = groups("groups", "group"),
                       .offset_groups = groups("deform_groups", "deformable_group")});
}

/// Each head of each query sums weighted samples from feature maps of several sizes, which lie one after another.
Expr deformable_attention(Call& call) {
  const Plugin plugin(call);
  ir::Graph& graph = call.graph();
  const DataType type = floats(call, 0).element();
  const Expr values = call.input(0, 4);  // [batch, pixels, heads, C]
  const Dims given = call.input(3, 6).shape();
  const Dims points{values.dim(0), given[1], values.dim(2), given[3], given[4]};  // [batch, query, head, level, point]
  const Dims taps_shape = joined(points, {1, 1});
  const int rank = static_cast<int>(taps_shape.size());
  const Expr sizes = cast(with_shape(call, call.input(1), {points[3], 2}, "spatial_shapes"), DataType::int64);
  const Expr starts = cast(with_shape(call, call.input(2), {points[3]}, "level_start_index"), DataType::int64);
  const Expr places = widen(with_shape(call, floats(call, 3), joined(points, {2}), "sampling_locations"));
  const Expr weights = widen(with_shape(call, floats(call, 4), points, "attention_weights"));

  const auto size_along = [&](int axis) { return along_axis(take(sizes, 1, axis), 3, rank); };
  const auto taps_along = [&](int axis) {
    const Expr place = reshape(take(places, -1, 1 - axis), taps_shape) * cast(size_along(axis), places.element());
    return linear_taps(place - 0.5, size_along(axis), rank - 2 + axis);
  };
  Taps down = taps_along(0), across = taps_along(1);
  const Expr heads = dim_scalar(graph, points[2]);
  const Expr image = iota_along(graph, points[0], 0, rank) * dim_scalar(graph, values.dim(1));
  const Expr line = image + along_axis(starts, 3, rank) + down.rows * size_along(1);
  down.rows = line * heads + iota_along(graph, points[2], 2, rank);
  across.rows = across.rows * heads;
  down.weights = down.weights * reshape(weights, taps_shape);
  return cast(reduce_taps(flatten_at(values, 3), down, across, rank - 3, "add"), type);
}

/// Lowers the node as one of ONNX's operators with the same axis.
Expr as_standard(Call& call, std::string_view name, Exprs inputs) {
  const Plugin plugin(call);
  return lower_as(call, name, std::move(inputs), take_attributes(call, {"axis"}));
}

Expr quantize_fp8(Call& call) {
  const Expr zero_point = ir::scalar(call.graph(), DataType::float8e4m3fn, 0);
  return as_standard(call, "QuantizeLinear", {floats(call, 0), floats(call, 1), zero_point});
}

Expr dequantize_fp8(Call& call) {
  // These operators are older than ONNX's 8-bit floats, so files hold the codes as bytes.
  const DataType type = call.input(0).element();
  if (type != DataType::float8e4m3fn && type != DataType::uint8 && type != DataType::int8) {
    invalid("input 0 is {}; expected float8e4m3fn, or its bits in bytes", type);
  }
  const Expr codes = is_float(type) ? call.input(0) : bitcast(call.input(0), DataType::float8e4m3fn);
  return as_standard(call, "DequantizeLinear", {codes, floats(call, 1)});
}

const Family family("TensorRT plugins", [](Registry& registry) {
  registry.add("*.grid_sampler", 1, grid_sampler);
  registry.add("*.MMCVModulatedDeformConv2d", 1, modulated_deform_conv);
  registry.add("*.ModulatedDeformConv2d", 1, modulated_deform_conv);
  registry.add("*.MultiscaleDeformableAttnPlugin_TRT", 1, deformable_attention);
  registry.add("*.TRT_FP8DequantizeLinear", 1, dequantize_fp8);
  registry.add("*.TRT_FP8QuantizeLinear", 1, quantize_fp8).note = "gives float8e4m3fn";
});

}  // namespace
}  // namespace propfan::onnx
