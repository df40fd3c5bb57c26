// Operators that read an image at places that another tensor gives.
#include "onnx/ops/sampling.h"

namespace propfan::onnx {

Expr sample_grid(const Call& call, Filter filter, std::string_view padding, bool align_corners) {
  ir::Graph& graph = call.graph();
  const Expr x = channels_last(call.input(0));
  const int axes = x.rank() - 2;
  Dims grid_shape = call.input(1, x.rank()).shape();
  grid_shape.front() = x.dim(0);
  grid_shape.back() = axes;
  Expr grid = widen(with_shape(call, call.input(1), grid_shape, "grid"));

  const Border mirror = align_corners ? Border::mirror_at_centre : Border::mirror_at_edge;
  const Border border = padding == "zeros" ? Border::zeros : padding == "border" ? Border::repeat : mirror;
  if (x.element() == DataType::float64) grid = cast(grid, DataType::float64);

  Exprs coordinates;
  for (int axis = 0; axis < axes; ++axis) {
    const Expr unit = take(grid, -1, axes - 1 - axis) + 1;
    const Expr size = dim_scalar(graph, x.dim(axis + 1), grid.element());
    coordinates.push_back(align_corners ? unit / 2 * (size - 1) : (unit * size - 1) / 2);
  }
  const Exprs terms = interpolation_terms(x, iota_along(graph, x.dim(0), 0, axes + 1), coordinates, filter, border);
  return channels_first(cast(combine(Scalar::add, terms), x.element()));
}

Expr deform(const Call& call, const Deformation& how) {
  ir::Graph& graph = call.graph();
  const Expr x = call.input(0);
  const Expr weights = channels_last(how.weights);
  const Ints& kernel = how.kernel;
  const ir::Sliding& sliding = how.sliding;
  const int axes = x.rank() - 2;
  const Dims sizes = dims_between(x, 2, x.rank());
  const Dim& batch = x.dim(0);
  const Dim parts = how.offset_groups, taps = element_count(kernel);
  const Dim part_channels = divide_evenly(call, x.dim(1), parts, "the number of channels");
  Dims places;
  for (int axis = 0; axis < axes; ++axis) {
    const Dim room =
        sizes[axis] + sliding.before[axis] + sliding.after[axis] - sliding.dilations[axis] * (kernel[axis] - 1);
    places.push_back(floor_div(room - 1, sliding.strides[axis]) + 1);
  }

  // Each group of channels is an image of its own. The points have the axes [image, tap…, place…].
  const Dims points = joined(joined({batch * parts}, to_dims(kernel)), places);
  const int rank = 1 + 2 * axes;
  const Expr offsets =
      reshape(widen(with_shape(call, how.offsets, joined({batch, parts * taps * axes}, places), "offset")),
              {batch * parts * taps, axes, product(places)});
  Exprs coordinates;
  for (int axis = 0; axis < axes; ++axis) {
    const Expr tap = iota_along(graph, kernel[axis], 1 + axis, rank) * dim_scalar(graph, sliding.dilations[axis]);
    const Expr start =
        iota_along(graph, places[axis], 1 + axes + axis, rank) * dim_scalar(graph, sliding.strides[axis]);
    const Expr regular = start + tap - dim_scalar(graph, sliding.before[axis]);
    coordinates.push_back(cast(regular, offsets.element()) + reshape(take(offsets, 1, axis), points));
  }
  const Expr images = channels_last(reshape(x, joined({batch * parts, part_channels}, sizes)));
  const Expr image = iota_along(graph, batch * parts, 0, rank);
  Expr samples = combine(Scalar::add, interpolation_terms(images, image, coordinates, Filter::linear, Border::zeros));
  if (how.mask) {
    const Expr mask = with_shape(call, how.mask, joined({batch, parts * taps}, places), "mask");
    samples = samples * reshape(widen(mask), joined(points, {1}));
  }

  // What remains is an ordinary convolution whose kernel covers the taps of one place.
  samples = reshape(cast(samples, x.element()), {batch, parts, taps, product(places), part_channels});
  samples = reshape(transpose(samples, {0, 3, 2, 1, 4}), {batch * product(places), taps, x.dim(1)});
  Expr result =
      conv(samples, reshape(weights, {weights.dim(0), taps, weights.dim(-1)}), {{1}, {1}, {0}, {0}}, how.groups);
  if (how.bias) result = result + with_shape(call, how.bias, {weights.dim(0)}, "B");
  return channels_first(reshape(result, joined(joined({batch}, places), {weights.dim(0)})));
}

namespace {

Expr grid_sample(Call& call) {
  const std::string mode = call.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  const Filter filter = mode == "nearest" ? Filter::nearest : mode.ends_with("cubic") ? Filter::cubic : Filter::linear;
  const bool align_corners = call.flag("align_corners");
  const std::string padding = call.choice("padding_mode", {"zeros", "border", "reflection"});
  return sample_grid(call, filter, padding, align_corners);
}

Expr affine_grid(Call& call) {
  ir::Graph& graph = call.graph();
  const Dims size = call.dims(1, false);
  if (size.size() != 4 && size.size() != 5) invalid("size has {} values; expected 4 or 5", size.size());
  const int axes = static_cast<int>(size.size()) - 2;
  const Expr theta = widen(with_shape(call, call.input(0), {size[0], axes, axes + 1}, "theta"));
  const bool align_corners = call.flag("align_corners");
  const auto number = [&](const Dim& value) { return dim_scalar(graph, value, theta.element()); };
  const auto column = [&](int index) {
    return reshape(take(theta, 2, index), joined(joined({size[0]}, Dims(axes, 1)), {axes}));
  };
  Expr grid = column(axes);
  for (int axis = 0; axis < axes; ++axis) {
    const Dim& count = size[2 + axis];
    const Expr twice = iota_along(graph, count, 1 + axis, axes + 2, theta.element()) * 2;
    const Expr place = align_corners ? twice / number(max(count - 1, 1)) - 1 : (twice + 1) / number(count) - 1;
    grid = grid + place * column(axes - 1 - axis);
  }
  return cast(grid, call.input(0).element());
}

Expr deform_conv(Call& call) {
  const Expr x = call.input(0);
  const Expr weights = call.input(1, x.rank());
  const Ints kernel = read_kernel(call, 1);
  return deform(call, {.weights = weights,
                       .offsets = call.input(2),
                       .bias = call.optional_input(3),
                       .mask = call.optional_input(4),
                       .kernel = kernel,
                       .sliding = read_sliding(call, dims_between(channels_last(x), 1, x.rank() - 1), kernel),
                       .groups = positive_integer(call, "group", 1),
                       .offset_groups = positive_integer(call, "offset_group", 1)});
}

const Family family("Sampling", [](Registry& registry) {
  registry.add("AffineGrid", 20, affine_grid);
  registry.add("DeformConv", 19, deform_conv);
  registry.add("GridSample", 16, grid_sample);
});

}  // namespace
}  // namespace propfan::onnx
