// Normalisation over groups of channels, and the operators built on p-norms.
#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

/// Normalises each of `groups` runs of channels, then scales and shifts each of `parts` runs.
Expr normalise_groups(Call& call, const Dim& groups, const Dim& parts) {
  const Expr x = call.input(0);
  const auto split = [&](Expr whole, const Dim& count) {
    const Dim channels = divide_evenly(call, x.dim(1), count, "the number of channels");
    return reshape(whole, {x.dim(0), count, channels * product(dims_between(x, 2, x.rank()))});
  };
  const Expr normal = reshape(norm(split(x, groups), {}, {}, call.real("epsilon", 1e-5F)), x.shape());
  const Expr scale = with_shape(call, call.input(1), {parts}, "scale");
  const Expr bias = with_shape(call, call.input(2), {parts}, "bias");
  const Expr runs = parts == x.dim(1) ? normal : split(normal, parts);
  return reshape(runs * along_axis(scale, 1, runs.rank()) + along_axis(bias, 1, runs.rank()), x.shape());
}

Expr instance_normalization(Call& call) {
  const Dim channels = call.input(0).dim(1);
  return normalise_groups(call, channels, channels);
}

Expr group_normalization(Call& call) {
  const Dim groups = positive_integer(call, "num_groups");
  call.ignore("stash_type");
  return normalise_groups(call, groups, call.opset() < 21 ? groups : call.input(0).dim(1));
}

Expr local_response_normalization(Call& call) {
  const Expr x = widen(call.input(0));
  const std::int64_t size = positive_integer(call, "size");
  const Expr squares = reshape(x * x, {x.dim(0), x.dim(1), product(dims_between(x, 2, x.rank()))});
  const Expr sums = reshape(window(squares, "add", {size}, {{1}, {1}, {(size - 1) / 2}, {size / 2}}), x.shape());
  const Expr level = call.real("bias", 1) + call.real("alpha", 1e-4F) / static_cast<double>(size) * sums;
  return cast(x / map(Scalar::pow, level, call.real("beta", 0.75)), call.input(0).element());
}

/// The p-norm of `x`, widened, over whatever `sum` adds up.
template <class Sum>
Expr p_norm(Call& call, Expr x, const Sum& sum) {
  const auto p = static_cast<double>(positive_integer(call, "p", 2));
  x = widen(x);
  if (p == 1) return sum(map(Scalar::abs, x));
  if (p == 2) return map(Scalar::sqrt, sum(x * x));
  return map(Scalar::pow, sum(map(Scalar::pow, map(Scalar::abs, x), p)), 1 / p);
}

Expr lp_normalization(Call& call) {
  const Expr x = call.input(0);
  const int axis = call.axis("axis", -1, x.rank());
  const Expr length = p_norm(call, x, [&](Expr powers) { return reduce(powers, {axis}, "add"); });
  return cast(select(map(Scalar::equal, length, 0), length, widen(x) / length), x.element());
}

Expr lp_pool(Call& call) {
  const Expr x = channels_last(call.input(0));
  const Ints kernel = call.ints("kernel_shape");
  const Dims sizes = dims_between(x, 1, x.rank() - 1);
  const ir::Sliding sliding = apply_ceil_mode(call, read_sliding(call, sizes, kernel), sizes, kernel);
  const Expr result = p_norm(call, x, [&](Expr powers) { return window(powers, "add", kernel, sliding); });
  return channels_first(cast(result, x.element()));
}

Expr global_lp_pool(Call& call) {
  const Expr x = call.input(0);
  return cast(p_norm(call, x, [](Expr powers) { return reduce(powers, axis_range(2, powers.rank()), "add"); }),
              x.element());
}

const Family family("Channel norms", [](Registry& registry) {
  registry.add("GlobalLpPool", 2, global_lp_pool);
  registry.add("GroupNormalization", 18, group_normalization);
  registry.add("InstanceNormalization", 6, instance_normalization);
  registry.add("LpNormalization", 1, lp_normalization);
  registry.add("LpPool", 2, lp_pool);
  registry.add("LRN", 1, local_response_normalization);
});

}  // namespace
}  // namespace propfan::onnx
