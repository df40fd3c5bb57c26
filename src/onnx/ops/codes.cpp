// Pieces of the quantised operators.
#include "onnx/ops/codes.h"

namespace propfan::onnx {

Expr encode(Expr steps, Expr zero_point, DataType type, bool saturate) {
  steps = widen(steps);
  if (is_integer(type)) steps = map(Scalar::round, steps);
  // The zero point of an 8-bit float is 0, and adding it would turn -0 into +0.
  if (zero_point && (is_integer(type) || bit_width(type) < 8)) steps = steps + cast(zero_point, steps.element());
  return is_integer(type) ? saturated(steps, type) : cast(steps, type, saturate);
}

Expr centred(Expr x, Expr zero_point, DataType type) {
  return zero_point ? cast(x, type) - cast(zero_point, type) : cast(x, type);
}

Expr parameter(const Call& call, std::size_t index) {
  const Expr value = call.optional_input(index);
  return value && product(value.shape()) == 1 ? reshape(value, {}) : value;
}

Quantised quantise_to_range(Expr x) {
  const Expr low = map(Scalar::min, reduce(x, axis_range(0, x.rank()), "min", false), 0);
  const Expr high = map(Scalar::max, reduce(x, axis_range(0, x.rank()), "max", false), 0);
  const Expr scale = select(low < high, (high - low) / 255, scalar_like(x, 1));
  const Expr zero_point = encode(-low / scale, {}, DataType::uint8);
  return {encode(x / scale, zero_point, DataType::uint8), scale, zero_point};
}

Expr per_row(Expr parameter, Expr a) {
  return parameter && parameter.rank() == 1 && a.rank() > 1 ? unsqueeze(parameter, 1) : parameter;
}

Expr centred_product(Expr a, Expr a_zero, Expr b, Expr b_zero) {
  const DataType type = is_integer(a.element()) && is_integer(b.element()) ? DataType::int32 : DataType::float32;
  return matmul(centred(a, per_row(a_zero, a), type), centred(b, b_zero, type));
}

Expr centred_convolution(Call& call, Expr x, Expr x_zero, std::size_t weights_input, Expr weights_zero) {
  const Expr weights = call.input(weights_input, x.rank());
  if (weights_zero && weights_zero.rank() == 1) weights_zero = along_axis(weights_zero, 0, weights.rank());
  const ir::Sliding sliding = read_sliding(call, dims_between(x, 1, x.rank() - 1), read_kernel(call, weights_input));
  return conv(centred(x, x_zero, DataType::int32), channels_last(centred(weights, weights_zero, DataType::int32)),
              sliding, positive_integer(call, "group", 1));
}

Expr requantised_convolution(Call& call, Expr x) {
  Expr sums = centred_convolution(call, x, call.scalar_input(2), 3, parameter(call, 5));
  if (call.has_input(8)) sums = sums + with_shape(call, call.input(8), {sums.dim(-1)}, "B");
  const Expr weights_scale = product(call.input(4).shape()) == 1 ? call.scalar_input(4) : call.input(4, 1);
  const Expr scale = call.scalar_input(1) * weights_scale / call.scalar_input(6);
  return encode(cast(sums, DataType::float32) * scale, call.scalar_input(7), call.input(7).element());
}

Expr unpack(Expr bytes, std::int64_t bits) {
  if (bytes.element() != DataType::uint8) invalid("packed values are {}; expected uint8", bytes.element());
  if (bytes.rank() == 0) invalid("packed values need an axis");
  // The cast comes first because an engine file keeps weights as they are before it. Each later step only doubles
  // them, which is as much as constant folding allows when the engine is loaded.
  Expr codes = cast(bytes, DataType::int32);
  for (int width = 4; width >= bits; width /= 2) {
    const Expr halves = map(Scalar::shift_right, unsqueeze(codes, -1), iota(bytes.graph(), 2, DataType::int32) * width);
    codes = reshape(map(Scalar::bit_and, halves, (1 << width) - 1),
                    joined(dims_between(codes, 0, codes.rank() - 1), {2 * codes.dim(-1)}));
  }
  return codes;
}

Expr packed_pairs(Expr table) {
  if (!table.is(ir::Op::Constant) || (table.element() != DataType::int4 && table.element() != DataType::uint4))
    return {};
  if (table.rank() == 0 || table.dim(-1).constant() % 2 != 0) return {};
  const Tensor& codes = table->attributes.tensor("value");
  Shape shape = codes.shape();
  shape.back() /= 2;
  Tensor packed(DataType::uint8, shape);
  const auto* source = static_cast<const std::uint8_t*>(codes.data());
  auto* target = packed.data<std::uint8_t>();
  // Signed codes rise by 8.
  const unsigned signs = codes.type() == DataType::int4 ? 0x88 : 0;
  for (std::int64_t i = 0, count = packed.size(); i < count; ++i) {
    target[i] = static_cast<std::uint8_t>(((source[2 * i] & 15U) | (source[2 * i + 1] & 15U) << 4U) ^ signs);
  }
  return constant(table.graph(), packed);
}

Expr unpack_pairs(Expr pairs, DataType type) {
  const Expr codes = cast(unpack(pairs, 4), DataType::float32);
  return type == DataType::int4 ? codes - 8 : codes;
}

Blocks::Blocks(Dims shape, int axis, std::int64_t size)
    : shape_(std::move(shape)),
      axis_(axis),
      count_(ceil_div(shape_[axis], size)),
      size_(count_ == 1 ? shape_[axis] : Dim(size)) {}

Expr Blocks::split(Expr x) const {
  Dims after(shape_.size());
  after[axis_] = count_ * size_ - shape_[axis_];
  Dims shape = parameter_shape();
  shape.insert(shape.begin() + axis_ + 1, size_);
  return reshape(pad(x, Dims(shape_.size()), after), shape);
}

Expr Blocks::join(Expr x) const {
  Dims shape = shape_;
  shape[axis_] = count_ * size_;
  return slice_axis(reshape(x, shape), axis_, 0, shape_[axis_]);
}

Dims Blocks::parameter_shape() const {
  Dims shape = shape_;
  shape[axis_] = count_;
  return shape;
}

}  // namespace propfan::onnx
