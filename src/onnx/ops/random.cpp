// Random tensors. All draw from the context's generator.
#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

Expr draw(Call& call, const Dims& shape, bool normal) {
  const std::optional<double> seed = call.has("seed") ? std::optional(call.real("seed")) : std::nullopt;
  return random(call.graph(), shape, normal, call.random_stream(seed));
}

Expr distribution(Call& call, bool normal) {
  const bool like_input = call.has_input(0);
  const DataType type = call.data_type("dtype", like_input ? call.input(0).element() : DataType::float32);
  if (!is_float(type)) invalid("cannot draw values of type {}; set dtype to a float type", type);
  Expr values = draw(call, like_input ? call.input(0).shape() : to_dims(call.ints("shape")), normal);
  if (type == DataType::float64) values = cast(values, type);
  if (normal) return cast(values * call.real("scale", 1) + call.real("mean", 0), type);
  const double low = call.real("low", 0);
  return cast(values * (call.real("high", 1) - low) + low, type);
}

Expr bernoulli(Call& call) {
  const Expr chance = call.input(0);
  const Expr hit = draw(call, chance.shape(), false) < cast(chance, DataType::float32);
  return cast(hit, call.data_type("dtype", chance.element()));
}

Expr multinomial(Call& call) {
  const Expr logits = cast(call.input(0, 2), DataType::float32);
  const Dim& classes = logits.dim(1);
  call.require(less(0, classes), "there are no classes to draw from");
  const Expr bounds = unsqueeze(prefix_scan(softmax(logits, 1), 1, "add"), 1);
  const Expr total = slice_axis(bounds, 2, classes - 1, 1);
  const Expr points = draw(call, {logits.dim(0), positive_integer(call, "sample_size", 1), 1}, false) * total;
  const Expr passed = cast(slice_axis(bounds, 2, 0, classes - 1) <= points, DataType::int64);
  return cast(reduce(passed, {2}, "add", false), call.data_type("dtype", DataType::int32));
}

const Family family("Random numbers", [](Registry& registry) {
  const auto normal = [](Call& call) { return distribution(call, true); };
  const auto uniform = [](Call& call) { return distribution(call, false); };
  registry.add("Bernoulli", 15, bernoulli);
  registry.add("Multinomial", 7, multinomial);
  registry.add("RandomNormal", 1, normal);
  registry.add("RandomNormalLike", 1, normal);
  registry.add("RandomUniform", 1, uniform);
  registry.add("RandomUniformLike", 1, uniform);
});

}  // namespace
}  // namespace propfan::onnx
