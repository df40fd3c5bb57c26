// Maximum and average pooling, over windows or over whole planes.
#include "onnx/ops/common.h"

namespace propfan::onnx {
namespace {

struct Pool {
  explicit Pool(Call& call)
      : x(channels_last(call.input(0))),
        sizes(dims_between(x, 1, x.rank() - 1)),
        kernel(call.ints("kernel_shape")),
        stated(read_sliding(call, sizes, kernel)),
        sliding(apply_ceil_mode(call, stated, sizes, kernel)) {}

  Expr x;  // channels last
  Dims sizes;
  Ints kernel;
  ir::Sliding stated;
  ir::Sliding sliding;  // with what ceil_mode adds
};

/// The row-major place, within its plane, of the first element of each window that equals `maxima`.
Expr places_of_maxima(const Pool& pool, Expr maxima) {
  ir::Graph& graph = maxima.graph();
  const int count = static_cast<int>(pool.sizes.size());
  const auto number = [&](const Dim& value) { return dim_scalar(graph, value); };
  // The axes are [windows…, taps…]. A tap in the padding gets the place one past the plane's end.
  Expr places = number(0);
  Expr inside = ir::scalar(graph, DataType::boolean, 1);
  for (int i = 0; i < count; ++i) {
    const Expr start = iota_along(graph, maxima.dim(1 + i), i, 2 * count) * number(pool.sliding.strides[i]);
    const Expr tap = iota_along(graph, pool.kernel[i], count + i, 2 * count) * number(pool.sliding.dilations[i]);
    const Expr place = start + tap - number(pool.sliding.before[i]);
    inside = map(Scalar::bit_and, inside, map(Scalar::bit_and, place >= 0, place < number(pool.sizes[i])));
    places = places * number(pool.sizes[i]) + place;
  }
  const Dim area = product(pool.sizes);
  const Expr values =
      gather(reshape(pool.x, {pool.x.dim(0), area, pool.x.dim(-1)}), select(inside, places, number(0)), 1);
  for (int i = 0; i < count; ++i) maxima = unsqueeze(maxima, -2);
  const Expr is_nan = map(Scalar::logical_not, map(Scalar::equal, values, values));
  const Expr wins = map(Scalar::bit_or, map(Scalar::equal, values, maxima), is_nan);
  const Expr candidates = select(wins, unsqueeze(select(inside, places, number(area)), -1), number(area));
  return reduce(candidates, axis_range(1 + count, 1 + 2 * count), "min", false);
}

Expr to_column_major(Expr places, const Dims& sizes) {
  const auto number = [&](const Dim& value) { return dim_scalar(places.graph(), value); };
  Expr result = number(0);
  for (auto size = sizes.rbegin(); size != sizes.rend(); ++size) {
    result = result * number(*size) + map(Scalar::mod, places, number(*size));
    places = places / number(*size);
  }
  return result;
}

Exprs max_pool(Call& call) {
  const Pool pool(call);
  const Expr y = window(pool.x, "max", pool.kernel, pool.sliding);
  const bool column_major = call.flag("storage_order");
  if (!call.has_output(1)) return {channels_first(y)};
  ir::Graph& graph = call.graph();
  const Expr places = places_of_maxima(pool, y);
  const Expr plane = iota_along(graph, y.dim(0), 0, y.rank()) * dim_scalar(graph, y.dim(-1)) + iota(graph, y.dim(-1));
  const Expr first = plane * dim_scalar(graph, product(pool.sizes));
  return {channels_first(y), channels_first(first + (column_major ? to_column_major(places, pool.sizes) : places))};
}

Expr average_pool(Call& call) {
  const Pool pool(call);
  const Dims none(pool.sizes.size());
  if (!call.flag("count_include_pad") || (pool.stated.before == none && pool.stated.after == none)) {
    return channels_first(window(pool.x, "mean", pool.kernel, pool.sliding));
  }
  // The stated padding counts, but what ceil_mode adds does not. So each window's count is a product over the axes.
  const Expr sums = window(widen(pool.x), "add", pool.kernel, pool.sliding);
  ir::Graph& graph = call.graph();
  Expr counts = dim_scalar(graph, 1);
  for (int i = 0; i < std::ssize(pool.sizes); ++i) {
    Expr taps = dim_scalar(graph, pool.kernel[i]);
    if (less_equal(pool.sliding.after[i], pool.stated.after[i]) != 1) {
      const std::int64_t dilation = pool.sliding.dilations[i];
      const Dim padded = pool.stated.before[i] + pool.sizes[i] + pool.stated.after[i];
      const Expr start =
          iota_along(graph, sums.dim(1 + i), 1 + i, sums.rank()) * dim_scalar(graph, pool.sliding.strides[i]);
      taps = map(Scalar::min, taps, (dim_scalar(graph, padded + dilation - 1) - start) / dim_scalar(graph, dilation));
    }
    counts = counts * taps;
  }
  return channels_first(cast(sums / cast(counts, sums.element()), pool.x.element()));
}

Expr global_pool(Call& call, std::string_view op) {
  const Expr x = call.input(0);
  return reduce(x, axis_range(2, x.rank()), op);
}

const Family family("Pooling", [](Registry& registry) {
  registry.add("AveragePool", 1, average_pool);
  registry.add("GlobalAveragePool", 1, [](Call& call) { return global_pool(call, "mean"); });
  registry.add("GlobalMaxPool", 1, [](Call& call) { return global_pool(call, "max"); });
  registry.add("MaxPool", 1, max_pool);
});

}  // namespace
}  // namespace propfan::onnx
