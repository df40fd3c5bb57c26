// Checks and views of operands.
#include "onnx/ops/operands.h"

#include <cmath>

#include "eval/evaluate.h"

namespace propfan::onnx {

Dims joined(Dims first, const Dims& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Expr with_shape(const Call& call, Expr x, const Dims& shape, std::string_view name) {
  if (x.rank() != std::ssize(shape)) invalid("{} has rank {}; expected {}", name, x.rank(), shape.size());
  for (int axis = 0; axis < x.rank(); ++axis) {
    call.require(equal(x.dim(axis), shape[axis]), text("axis {} of {} has size {{}}; expected {{}}", axis, name),
                 {x.dim(axis), shape[axis]});
  }
  return reshape(x, shape);
}

Expr take(Expr x, std::int64_t axis, const Dim& index) { return squeeze(slice_axis(x, axis, index, 1), axis); }

Expr stack(Exprs parts, std::int64_t axis) {
  for (Expr& part : parts) part = unsqueeze(part, axis);
  return concat(parts, axis);
}

Expr saturated(Expr x, DataType type) {
  const double codes = std::ldexp(1, bit_width(type));
  const double lowest = is_signed_integer(type) ? -codes / 2 : 0;
  // A float32 cannot hold the upper end of a wider type.
  return cast(clamp(bit_width(type) > 16 ? cast(x, DataType::float64) : x, lowest, lowest + codes - 1), type);
}

Dim divide_evenly(const Call& call, const Dim& size, const Dim& count, std::string_view what) {
  Dim part = floor_div(size, count);
  call.require(equal(part * count, size), text("{} is {{}}; expected a multiple of {{}}", what), {size, count});
  return part;
}

std::int64_t positive_integer(Call& call, std::string_view name, std::optional<std::int64_t> fallback) {
  const std::int64_t number = call.integer(name, fallback);
  if (number < 1) invalid("{} is {}; expected at least 1", name, number);
  return number;
}

Dim size_input(const Call& call, std::size_t index) {
  const Expr number = cast(call.scalar_input(index), DataType::int64);
  const std::optional<Tensor> known = eval::constant_value(number);
  Dim size = known ? Dim(to_integers(*known)[0]) : read_dims(number, false)[0];
  call.require(less_equal(0, size), text("input {} is {{}}; expected a size", index), {size});
  return size;
}

Ints read_kernel(Call& call, std::size_t index) {
  Ints kernel;
  for (int axis = 2; axis < call.input(index).rank(); ++axis) kernel.push_back(call.static_size(index, axis));
  const Ints stated = call.ints("kernel_shape", kernel);
  if (stated != kernel) invalid("kernel_shape is {}, but the weights have {}", to_string(stated), to_string(kernel));
  return kernel;
}

Exprs on_host(const Call& call, std::string_view name, Exprs inputs, std::vector<ir::Type> types,
              ir::Attributes attributes) {
  attributes.set_text("name", name);
  return call.graph().add_typed(ir::Op::Host, std::move(inputs), std::move(attributes), std::move(types)).results();
}

Expr content_of(Expr optional) {
  ir::Type type = optional.type();
  type.optional = false;
  const ir::Attributes attributes = ir::Attributes().set_text("name", "optional_get_element");
  return optional.graph().add_typed(ir::Op::Host, {optional}, attributes, {type}).result();
}

}  // namespace propfan::onnx
