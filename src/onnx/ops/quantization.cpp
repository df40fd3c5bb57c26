// Conversions between real and quantised values, and the products that work on quantised values.
#include <algorithm>

#include "onnx/ops/codes.h"
#include "onnx/ops/microsoft.h"
#include "onnx/ops/pack_rows.h"
#include "onnx/scope.h"

namespace propfan::onnx {
namespace {

/// How the scale and zero point meet input 0: one for all, one for each index of an axis, or one for each block on it.
class Granularity {
 public:
  explicit Granularity(Call& call) : call_(call), x_(call.input(0)) {
    const std::int64_t block = call.integer("block_size", 0);
    if (block < 0) invalid("block_size is {}; expected 0 or more", block);
    call.ignore("axis");
    if (!call.has("axis") && x_.rank() < 2) return;
    if (is_single(1) && (!call.has_input(2) || is_single(2))) return;
    axis_ = call.axis("axis", 1, x_.rank());
    if (block > 0) blocks_.emplace(x_.shape(), *axis_, block);
  }

  [[nodiscard]] Expr split(Expr x) const { return blocks_ ? blocks_->split(x) : x; }
  [[nodiscard]] Expr join(Expr x) const { return blocks_ ? blocks_->join(x) : x; }

  /// An input, shaped to broadcast against what `split` gives.
  [[nodiscard]] Expr spread(std::size_t input, std::string_view name) const {
    if (!axis_ || is_single(input)) return call_.scalar_input(input);
    if (blocks_) return blocks_->spread(with_shape(call_, call_.input(input), blocks_->parameter_shape(), name));
    return along_axis(broadcast_to(call_.input(input, 1), {x_.dim(*axis_)}), *axis_, x_.rank());
  }

 private:
  [[nodiscard]] bool is_single(std::size_t input) const { return product(call_.input(input).shape()) == 1; }

  const Call& call_;
  Expr x_;
  std::optional<int> axis_;
  std::optional<Blocks> blocks_;
};

/// A type attribute for which 0 means the default.
DataType type_or(Call& call, std::string_view name, DataType fallback) {
  return call.integer(name, 0) == 0 ? fallback : call.data_type(name);
}

Expr quantize(Call& call) {
  const Granularity parts(call);
  const Expr scale = parts.spread(1, "y_scale");
  const Expr zero_point = call.has_input(2) ? parts.spread(2, "y_zero_point") : Expr{};
  const DataType type = type_or(call, "output_dtype", zero_point ? zero_point.element() : DataType::uint8);
  if (zero_point && zero_point.element() != type) {
    invalid("output_dtype is {}, but the zero point is {}", type, zero_point.element());
  }
  const bool scale_sets_precision = is_half(scale.element()) || scale.element() == DataType::float32;
  const DataType precision = type_or(call, "precision", scale_sets_precision ? scale.element() : DataType::float32);
  const Expr x = parts.split(widen(cast(call.input(0), precision)));
  const Expr steps = cast(x / widen(cast(scale, precision)), precision);
  return parts.join(encode(steps, zero_point, type, call.flag("saturate", true)));
}

bool quantises_activations(const Call& call) {
  return std::ranges::any_of(call.scope().import().model.graph.nodes,
                             [](const NodeDef& node) { return node.op_type == "QuantizeLinear"; });
}

/// A Dequantise, for a constant matrix of weights that no integer product could take as they are. Else null.
Expr dequantise_weights(Call& call, DataType type) {
  const Expr codes = call.input(0), scales = call.input(1), zero_points = call.optional_input(2);
  if (codes.rank() != 2 || !is_static(codes.shape()) || product(scales.shape()) == 1 || !is_float(type)) return {};
  const std::int64_t bits = bit_width(codes.element());
  const std::int64_t block = call.integer("block_size", 0);
  if (block == 0 && (bits > 4 || quantises_activations(call))) return {};
  const int axis = call.axis("axis", 1, 2);
  const Dims by_block = block > 0 ? Blocks(codes.shape(), axis, block).parameter_shape() : Dims{codes.dim(axis)};
  if (scales.shape() != by_block || (zero_points && zero_points.shape() != by_block)) return {};

  const int along = block > 0 ? axis : 1 - axis;
  const auto turned = [&](Expr x) { return x && x.rank() == 2 && along == 0 ? transpose(x, {1, 0}) : x; };
  const std::int64_t columns = codes.dim(along).constant();
  const std::optional<PackedRows> rows = pack_rows({.rows = {codes.dim(1 - along)},
                                                    .columns = columns,
                                                    .bits = bits,
                                                    .block = block > 0 ? block : columns,
                                                    .codes = turned(codes),
                                                    .scales = turned(scales),
                                                    .zero_points = turned(zero_points)});
  return rows ? turned(rows->dequantised(rows->bytes, type)) : Expr{};
}

Expr dequantize(Call& call) {
  const Granularity parts(call);
  const DataType scale_type = call.input(1).element();
  const DataType type =
      type_or(call, "output_dtype", scale_type == DataType::float8e8m0 ? DataType::float32 : scale_type);
  if (const Expr weights = dequantise_weights(call, type)) return weights;
  const Expr codes = call.input(0), pairs = packed_pairs(codes);
  const Quantised x{.codes = parts.split(pairs ? unpack_pairs(pairs, codes.element()) : cast(codes, DataType::float32)),
                    .scale = parts.spread(1, "x_scale"),
                    .zero_point = call.has_input(2) ? parts.spread(2, "x_zero_point") : Expr{}};
  return parts.join(cast(x.decoded(), type));
}

Exprs dynamic_quantize(Call& call) {
  const auto [codes, scale, zero_point] = quantise_to_range(call.input(0));
  return {codes, scale, zero_point};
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

Expr conv_integer(Call& call) {
  const Expr x_zero = call.has_input(2) ? call.scalar_input(2) : Expr{};
  return channels_first(centred_convolution(call, channels_last(call.input(0)), x_zero, 1, parameter(call, 3)));
}

Expr qlinear_conv(Call& call) { return channels_first(requantised_convolution(call, channels_last(call.input(0)))); }

const Family family("Quantization", [](Registry& registry) {
  registry.add("ConvInteger", 10, conv_integer);
  registry.add("DequantizeLinear", 10, dequantize);
  registry.add("DynamicQuantizeLinear", 11, dynamic_quantize);
  registry.add("MatMulInteger", 10, matmul_integer);
  registry.add("QLinearConv", 10, qlinear_conv);
  registry.add("QLinearMatMul", 10, qlinear_matmul);
  registry.add("QuantizeLinear", 10, quantize);
  registry.add("com.microsoft.DequantizeLinear", 1, with_inputs<3, dequantize>);
  registry.add("com.microsoft.QuantizeLinear", 1, with_inputs<3, quantize>);
});

}  // namespace
}  // namespace propfan::onnx
