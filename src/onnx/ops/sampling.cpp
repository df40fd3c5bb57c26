// Operators that read an image at places that another tensor gives.
#include <array>
#include <cmath>

#include "onnx/ops/interpolation.h"

namespace propfan::onnx {
namespace {

Expr grid_sample(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr x = channels_last(call.input(0));
  const int axes = x.rank() - 2;
  Dims grid_shape = call.input(1, x.rank()).shape();
  grid_shape.front() = x.dim(0);
  grid_shape.back() = axes;
  Expr grid = widen(with_shape(call, call.input(1), grid_shape, "grid"));

  const std::string mode = call.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  const Filter filter = mode == "nearest" ? Filter::nearest : mode.ends_with("cubic") ? Filter::cubic : Filter::linear;
  const bool align_corners = call.flag("align_corners");
  const std::string padding = call.choice("padding_mode", {"zeros", "border", "reflection"});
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

/// Each of a region's bins gets as many samples as the largest needs; `counts` says how many it uses.
Dim largest_count(Expr counts) {
  const Expr most = reduce(cast(counts, DataType::int64), axis_range(0, counts.rank()), "max", false);
  return read_dims(map(Scalar::max, most, 1), false)[0];
}

// The samples of region operators have the axes [region, bin row, bin column, sample row, sample column].
constexpr int sample_rank = 5;
const Ints sample_axes{3, 4};

Expr per_region(Expr regions, int column) { return along_axis(take(regions, 1, column), 0, sample_rank); }

Expr roi_align(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr x = channels_last(call.input(0, 4));
  const Expr images = call.input(2, 1);
  const bool takes_mean = call.choice("mode", {"avg", "max"}) == "avg";
  const bool half_pixel = call.opset() >= 16 && call.choice("coordinate_transformation_mode",
                                                            {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const std::int64_t ratio = call.integer("sampling_ratio", 0);
  const std::array bins{positive_integer(call, "output_height", 1), positive_integer(call, "output_width", 1)};
  const Expr corners = widen(with_shape(call, call.input(1), {images.dim(0), 4}, "rois"));
  const Expr regions = corners * call.real("spatial_scale", 1) - (half_pixel ? 0.5 : 0);
  const DataType type = regions.element();

  Exprs coordinates, counts, conditions;
  for (int axis = 0; axis < 2; ++axis) {
    const Expr start = per_region(regions, 1 - axis);
    const Expr length = per_region(regions, 3 - axis) - start;
    const Expr bin_size = (half_pixel ? length : map(Scalar::max, length, 1)) / static_cast<double>(bins[axis]);
    const Expr count = ratio > 0 ? dim_scalar(graph, ratio, type) : map(Scalar::ceil, bin_size);
    const Expr sample = iota_along(graph, ratio > 0 ? ratio : largest_count(count), 3 + axis, sample_rank, type);
    const Expr bin = iota_along(graph, bins[axis], 1 + axis, sample_rank, type);
    const Expr place = start + bin * bin_size + (sample + 0.5) * bin_size / count;
    const Expr size = dim_scalar(graph, x.dim(1 + axis), type);
    coordinates.push_back(map(Scalar::min, map(Scalar::max, place, 0), size - 1));
    counts.push_back(count);
    conditions.push_back(map(Scalar::bit_and, place >= -1, place <= size));
    conditions.push_back(map(Scalar::bit_or, sample < count, sample < 1));
  }
  const Expr image = along_axis(check_index(images, x.dim(0)), 0, sample_rank);
  const Exprs terms = interpolation_terms(x, image, coordinates, Filter::linear, Border::repeat);
  const Expr is_inside = combine(Scalar::bit_and, {conditions[0], conditions[2], counts[0] > 0, counts[1] > 0});
  const Expr is_used = unsqueeze(map(Scalar::bit_and, conditions[1], conditions[3]), -1);
  // ONNX defines the mode 'max' on the weighted neighbours, not on their sum.
  Expr samples = combine(takes_mean ? Scalar::add : Scalar::max, terms);
  samples = select(unsqueeze(is_inside, -1), samples, scalar_like(samples, 0));
  samples = select(is_used, samples, scalar_like(samples, takes_mean ? 0 : -HUGE_VAL));
  Expr result = reduce(samples, sample_axes, takes_mean ? "add" : "max");
  if (takes_mean) result = result / unsqueeze(map(Scalar::max, counts[0] * counts[1], 1), -1);
  return channels_first(cast(squeeze(squeeze(result, 3), 3), x.element()));
}

Expr max_roi_pool(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr x = channels_last(call.input(0, 4));
  const Expr regions = widen(with_shape(call, call.input(1), {call.input(1, 2).dim(0), 5}, "rois"));
  const Ints bins = call.ints("pooled_shape");
  if (bins.size() != 2 || bins[0] < 1 || bins[1] < 1) invalid("pooled_shape must be two sizes of at least 1");
  const Expr scaled = regions * call.real("spatial_scale", 1);
  const Expr corners = map(Scalar::sign, scaled) * map(Scalar::floor, map(Scalar::abs, scaled) + 0.5);
  const DataType type = regions.element();

  Exprs coordinates, filled;
  for (int axis = 0; axis < 2; ++axis) {
    const auto within = [&](Expr place) {
      return map(Scalar::min, map(Scalar::max, place, 0), dim_scalar(graph, x.dim(1 + axis), type));
    };
    const Expr start = per_region(corners, 2 - axis);
    const Expr length = map(Scalar::max, per_region(corners, 4 - axis) - start + 1, 1);
    const Expr bin_size = length / static_cast<double>(bins[axis]);
    const Expr bin = iota_along(graph, bins[axis], 1 + axis, sample_rank, type);
    const Expr first = within(start + map(Scalar::floor, bin * bin_size));
    const Expr end = within(start + map(Scalar::ceil, (bin + 1) * bin_size));
    const Expr sample = iota_along(graph, largest_count(end - first), 3 + axis, sample_rank, type);
    coordinates.push_back(map(Scalar::min, first + sample, end - 1));
    filled.push_back(first < end);
  }
  const Expr image = check_index(cast(per_region(regions, 0), DataType::int64), x.dim(0));
  const Expr pixels = interpolation_terms(x, image, coordinates, Filter::nearest, Border::repeat)[0];
  const Expr samples = select(unsqueeze(combine(Scalar::bit_and, filled), -1), pixels, scalar_like(x, 0));
  return channels_first(reduce(samples, sample_axes, "max", false));
}

Expr deform_conv(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr x = call.input(0);
  const Expr weights = channels_last(call.input(1, x.rank()));
  const Ints kernel = read_kernel(call, 1);
  const int axes = x.rank() - 2;
  const Dims sizes = dims_between(x, 2, x.rank());
  const ir::Sliding sliding = read_sliding(call, sizes, kernel);
  const Dim& batch = x.dim(0);
  const Dim parts = positive_integer(call, "offset_group", 1), taps = element_count(kernel);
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
      reshape(widen(with_shape(call, call.input(2), joined({batch, parts * taps * axes}, places), "offset")),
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
  if (call.has_input(4)) {
    const Expr mask = with_shape(call, call.input(4), joined({batch, parts * taps}, places), "mask");
    samples = samples * reshape(widen(mask), joined(points, {1}));
  }

  // What remains is an ordinary convolution whose kernel covers the taps of one place.
  samples = reshape(cast(samples, x.element()), {batch, parts, taps, product(places), part_channels});
  samples = reshape(transpose(samples, {0, 3, 2, 1, 4}), {batch * product(places), taps, x.dim(1)});
  Expr result = conv(samples, reshape(weights, {weights.dim(0), taps, weights.dim(-1)}), {{1}, {1}, {0}, {0}},
                     positive_integer(call, "group", 1));
  if (call.has_input(3)) result = result + with_shape(call, call.input(3), {weights.dim(0)}, "B");
  return channels_first(reshape(result, joined(joined({batch}, places), {weights.dim(0)})));
}

const Family family("Sampling", [](Registry& registry) {
  registry.add("AffineGrid", 20, affine_grid);
  registry.add("DeformConv", 19, deform_conv);
  registry.add("GridSample", 16, grid_sample);
  registry.add("MaxRoiPool", 1, max_roi_pool);
  registry.add("RoiAlign", 10, roi_align);
});

}  // namespace
}  // namespace propfan::onnx
