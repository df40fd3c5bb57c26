// Operators that make a tensor from attributes or from shapes.
#include <algorithm>
#include <cmath>

#include "eval/evaluate.h"
#include "ir/float_sizes.h"
#include "onnx/ops/common.h"

namespace propfan::onnx {
namespace {

Tensor strings(const std::vector<std::string>& texts, Shape shape) {
  Tensor tensor(DataType::string, std::move(shape));
  std::ranges::copy(texts, tensor.data<std::string>());
  return tensor;
}

Tensor constant_tensor(Call& call) {
  if (call.has("value")) return call.tensor("value");
  if (call.has("sparse_value")) return call.tensor("sparse_value");
  if (call.has("value_int")) return make_integers(DataType::int64, {}, {call.integer("value_int")});
  if (call.has("value_float")) return make_tensor(DataType::float32, {}, {call.real("value_float")});
  if (call.has("value_string")) return strings({call.text("value_string")}, {});
  if (call.has("value_ints")) {
    const Ints values = call.ints("value_ints");
    return make_integers(DataType::int64, {std::ssize(values)}, values);
  }
  if (call.has("value_floats")) {
    const std::vector<double> values = call.reals("value_floats");
    return make_tensor(DataType::float32, {std::ssize(values)}, values);
  }
  if (!call.has("value_strings")) invalid("it has no attribute with a value");
  const std::vector<std::string> values = call.texts("value_strings");
  return strings(values, {std::ssize(values)});
}

Expr constant_of_shape(Call& call) {
  const Tensor value = call.has("value") ? call.tensor("value") : zeros(DataType::float32, {});
  if (value.size() != 1) invalid("attribute 'value' must have one element, but has {}", value.size());
  return broadcast_to(ir::constant(call.graph(), value.reshaped({})), call.dims(0, false));
}

/// A float that is a whole number known from constants and shapes, as exporters write `arange(n, dtype=float)`.
std::optional<Dim> whole_number(Expr x) {
  if (x.is(Scalar::cast) && !is_half(x.element())) {
    if (const auto values = known_values(x->inputs[0])) return values->front();
  }
  const std::optional<double> number = uniform_value(x);
  if (!number || std::trunc(*number) != *number || std::abs(*number) > 0x1p53) return std::nullopt;
  return static_cast<std::int64_t>(*number);
}

Dim steps_between(const Call& call, const Dim& start, const Dim& limit, const Dim& delta) {
  call.require(1 - equal(delta, 0), "delta must not be 0");
  return max(ceil_div(limit - start, delta), 0);
}

Dim range_length(const Call& call, Expr start, Expr limit, Expr delta) {
  if (is_integer(start.element())) {
    const Dim first = call.dim(0);
    const Dim end = call.dim(1);
    return steps_between(call, first, end, call.dim(2));
  }
  const auto first = whole_number(start);
  const auto end = whole_number(limit);
  const auto step = whole_number(delta);
  if (first && end && step) return steps_between(call, *first, *end, *step);
  const Expr steps =
      map(Scalar::ceil, cast(widen(limit) - widen(start), DataType::float64) / cast(delta, DataType::float64));
  // One that is made of sizes, as in `arange(0.5, height)`, is finite, and has a formula that need not be read.
  const Expr plain = cast(steps, DataType::int64);
  if (uniform_value(delta).value_or(0) != 0 && !eval::constant_value(plain) && ir::trace_formulas(plain)[0]) {
    return max(read_dims(plain)[0], 0);
  }
  // -1 stands for a quotient that is infinite or no number.
  const Expr length = cast(select(steps < 0x1p62, map(Scalar::relu, steps), scalar_like(steps, -1)), DataType::int64);
  const std::optional<Tensor> known = eval::constant_value(length);
  Dim count = known ? Dim(to_integers(*known)[0]) : read_dims(length)[0];
  call.require(less_equal(0, count), "start, limit and delta give no finite number of steps");
  return max(count, 0);
}

Expr range(Call& call) {
  const Expr start = call.scalar_input(0);
  const Expr limit = call.scalar_input(1);
  const Expr delta = call.scalar_input(2);
  const DataType stash = call.data_type("stash_type", DataType::float32);
  const DataType type = is_half(start.element()) ? stash : start.element();
  Expr values = iota(call.graph(), range_length(call, start, limit, delta), type);
  if (uniform_value(delta) != 1) values = values * cast(delta, type);
  if (uniform_value(start) != 0) values = values + cast(start, type);
  return cast(values, start.element());
}

Expr eye_like(Call& call) {
  const Expr x = call.input(0, 2);
  ir::Graph& graph = call.graph();
  const Expr offset = iota_along(graph, x.dim(1), 1, 2) - iota_along(graph, x.dim(0), 0, 2);
  return cast(map(Scalar::equal, offset, dim_scalar(graph, call.integer("k", 0))),
              call.data_type("dtype", x.element()));
}

Expr shape(Call& call) {
  const Expr x = call.input(0);
  const auto bound = [&](const char* name, int fallback) {
    const std::int64_t axis = call.integer(name, fallback);
    return static_cast<int>(std::clamp<std::int64_t>(axis < 0 ? axis + x.rank() : axis, 0, x.rank()));
  };
  const int first = bound("start", 0);
  return dims_tensor(call.graph(), dims_between(x, first, std::max(first, bound("end", x.rank()))));
}

const Family family("Constants and shapes", [](Registry& registry) {
  registry.add("Constant", 1, [](Call& call) { return ir::constant(call.graph(), constant_tensor(call)); });
  registry.add("ConstantOfShape", 9, constant_of_shape);
  registry.add("EyeLike", 9, eye_like);
  registry.add("Identity", 1, [](Call& call) { return call.value(0); });
  registry.add("Range", 11, range);
  registry.add("Shape", 1, shape);
  registry.add("Size", 1, [](Call& call) { return dim_scalar(call.graph(), product(call.input(0).shape())); });
});

}  // namespace
}  // namespace propfan::onnx
