// Batch, layer and RMS normalisation, and the Softmax family.
#include "onnx/ops/common.h"

namespace propfan::onnx {
namespace {

Exprs batch_norm(Call& call) {
  const Expr x = call.input(0);
  const DataType wide = compute_type(x.element());
  const double epsilon = call.real("epsilon", 1e-5);
  const double momentum = call.real("momentum", 0.9);
  call.ignore("is_test");
  if (call.opset() < 14 && call.has_output(1)) unsupported("training mode is supported from opset 14");
  const bool per_channel = call.flag("spatial", true);
  const int channel_axis = x.rank() > 1 ? 1 : 0;
  const auto parameter = [&](std::size_t index) {
    if (!per_channel && call.input(index).rank() > 1) return cast(call.input(index), wide);
    const Expr vector = call.input(index, 1);
    const Dim channels = x.rank() > 1 ? x.dim(1) : 1;
    call.require(equal(vector.dim(0), channels), "a parameter has {} values for {} channels",
                 {vector.dim(0), channels});
    return along_axis(cast(vector, wide), channel_axis, x.rank());
  };
  const auto scale_for = [&](Expr variance) { return parameter(1) / map(Scalar::sqrt, variance + epsilon); };

  if (!call.flag("training_mode")) {
    const Expr scale = scale_for(parameter(4));
    const Expr shift = parameter(2) - parameter(3) * scale;
    return {x * cast(scale, x.element()) + cast(shift, x.element())};
  }
  Ints axes = axis_range(2, x.rank());
  axes.push_back(0);
  const auto [mean, centred, variance] = moments(cast(x, wide), axes);
  const auto running = [&](std::size_t index, Expr current) {
    const Expr old = call.input(index);
    return cast(reshape(parameter(index) * momentum + current * (1 - momentum), old.shape()), old.element());
  };
  return {cast(centred * scale_for(variance) + parameter(2), x.element()), running(3, mean), running(4, variance)};
}

/// Normalises over the axes from `axis` on. `scale` and `bias` broadcast against `x`.
Expr normalise(Expr x, int axis, Expr scale, Expr bias, double epsilon, bool centre) {
  const Dims trailing = dims_between(x, axis, x.rank());
  Dims rows = dims_between(x, 0, axis);
  rows.push_back(product(trailing));
  const auto is_per_column = [&](Expr factor) { return !factor || factor.rank() <= std::ssize(trailing); };
  if (is_per_column(scale) && is_per_column(bias)) {
    const auto vector = [&](Expr factor) {
      return factor ? reshape(broadcast_to(factor, trailing), {rows.back()}) : factor;
    };
    return reshape(norm(reshape(x, rows), vector(scale), vector(bias), epsilon, centre), x.shape());
  }
  Expr y = reshape(norm(reshape(widen(x), rows), {}, {}, epsilon, centre), x.shape());
  y = y * broadcast_to(cast(scale, y.element()), x.shape());
  if (bias) y = y + broadcast_to(cast(bias, y.element()), x.shape());
  return cast(y, x.element());
}

Exprs layer_norm(Call& call) {
  const Expr x = call.input(0);
  const int axis = call.axis("axis", -1, x.rank());
  const double epsilon = call.real("epsilon", 1e-5);
  const DataType stash = call.data_type("stash_type", DataType::float32);
  const Expr y = normalise(x, axis, call.input(1), call.optional_input(2), epsilon, true);
  if (call.output_count() == 1) return {y};
  const Moments rows = moments(widen(x), axis_range(axis, x.rank()));
  return {y, cast(rows.mean, stash), cast(map(Scalar::rsqrt, rows.variance + epsilon), stash)};
}

Expr rms_norm(Call& call) {
  const Expr x = call.input(0);
  const Expr scale = call.input(1);
  call.ignore("stash_type");  // statistics are always in at least float32
  return cast(normalise(x, call.axis("axis", -1, x.rank()), scale, {}, call.real("epsilon", 1e-5), false),
              scale.element());
}

/// ONNX's function takes the mean of the squares minus the square of the mean, which cancels when the mean is large.
Expr mean_variance_norm(Call& call) {
  const Expr x = widen(call.input(0));
  const Ints given = call.ints("axes", {0, 2, 3});
  const Ints axes = given.empty() ? axis_range(0, x.rank()) : normalise_axes(given, x.rank());
  const Moments all = moments(x, axes);
  return cast(all.centred / (map(Scalar::sqrt, all.variance) + 1e-9), call.input(0).element());
}

/// Before opset 13, these operators took all axes from `axis` on as one.
template <Expr (*formula)(Expr, int)>
Expr along_one_axis(Call& call) {
  const Expr x = call.input(0);
  const int axis = call.axis("axis", call.opset() < 13 ? 1 : -1, x.rank());
  if (call.opset() >= 13 || axis == x.rank() - 1) return formula(x, axis);
  return reshape(formula(flatten_at(x, axis), 1), x.shape());
}

Expr plain_softmax(Expr x, int axis) { return softmax(x, axis); }

Expr log_softmax(Expr x, int axis) { return softmax(x, axis, true); }

Expr hardmax(Expr x, int axis) {
  const Expr places = iota_along(x.graph(), x.dim(axis), axis, x.rank());
  // An empty axis has no largest element, and needs none.
  Dims after(x.rank());
  after[axis] = equal(x.dim(axis), 0);
  const Expr largest = arg_reduce(pad(x, Dims(x.rank()), after), axis, "max");
  return cast(map(Scalar::equal, places, largest), x.element());
}

const Family family("Normalisation", [](Registry& registry) {
  registry.add("BatchNormalization", 1, batch_norm).note = "training mode from opset 14";
  registry.add("Hardmax", 1, along_one_axis<hardmax>);
  registry.add("LayerNormalization", 17, layer_norm);
  registry.add("LogSoftmax", 1, along_one_axis<log_softmax>);
  registry.add("MeanVarianceNormalization", 9, mean_variance_norm);
  registry.add("RMSNormalization", 23, rms_norm);
  registry.add("Softmax", 1, along_one_axis<plain_softmax>);
});

}  // namespace
}  // namespace propfan::onnx
