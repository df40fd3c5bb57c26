// Resize and Upsample, one axis at a time, as weighted Gathers.
#include <algorithm>
#include <cmath>

#include "onnx/ops/interpolation.h"

namespace propfan::onnx {
namespace {

struct Fraction {
  Dim above;
  Dim below = 1;
};

struct ResizedAxis {
  int axis = 0;
  Dim size;
  Fraction scale;
  Expr crop_start;
  Expr crop_end;
};

struct Method {
  Filter filter = Filter::nearest;
  std::string transformation = "asymmetric";
  std::string rounding;  // empty before opset 11: down when growing, up when shrinking
  double sharpness = -0.75;
  bool antialias = false;
  bool exclude_outside = false;
  double extrapolation = 0;
};

/// The simplest fraction that rounds to `scale`, so that 0.7 of 10 is 7, although the nearest float is below 0.7.
Fraction to_fraction(double scale) {
  if (!(scale > 1e-9 && scale < 1e9)) invalid("a scale is {}; expected a number above 0 and below 1e9", scale);
  std::int64_t above = 1, below = 0, earlier_above = 0, earlier_below = 1;
  for (double rest = scale;; rest = 1 / (rest - std::floor(rest))) {
    const auto whole = static_cast<std::int64_t>(rest);
    earlier_above = std::exchange(above, whole * above + earlier_above);
    earlier_below = std::exchange(below, whole * below + earlier_below);
    const double ratio = static_cast<double>(above) / static_cast<double>(below);
    if (static_cast<float>(ratio) == static_cast<float>(scale)) return {above, below};
  }
}

std::vector<ResizedAxis> from_scales(Expr x, const Ints& axes, const std::vector<double>& scales) {
  if (scales.size() != axes.size()) invalid("there are {} scales for {} axes", scales.size(), axes.size());
  std::vector<ResizedAxis> result;
  for (std::size_t index = 0; index < axes.size(); ++index) {
    const Fraction scale = to_fraction(scales[index]);
    result.push_back({static_cast<int>(axes[index]), floor_div(x.dim(axes[index]) * scale.above, scale.below), scale});
  }
  return result;
}

std::vector<ResizedAxis> from_sizes(Expr x, const Ints& axes, const Dims& sizes, const std::string& policy) {
  if (sizes.size() != axes.size()) invalid("there are {} sizes for {} axes", sizes.size(), axes.size());
  std::vector<ResizedAxis> result;
  for (std::size_t index = 0; index < axes.size(); ++index) {
    result.push_back({static_cast<int>(axes[index]), sizes[index], {sizes[index], x.dim(axes[index])}});
  }
  if (policy == "stretch" || result.empty()) return result;

  Fraction common = result[0].scale;
  for (const ResizedAxis& resized : result) {
    const Dim is_smaller = less(resized.scale.above * common.below, common.above * resized.scale.below);
    const Dim wins = policy == "not_larger" ? is_smaller : 1 - is_smaller;
    common = {select(wins, resized.scale.above, common.above), select(wins, resized.scale.below, common.below)};
  }
  for (ResizedAxis& resized : result) {
    resized.scale = common;
    resized.size = floor_div(2 * x.dim(resized.axis) * common.above + common.below, 2 * common.below);
  }
  return result;
}

/// Where each new element lies along the old axis. One division of whole numbers keeps ties exact.
Expr source_coordinates(ir::Graph& graph, const ResizedAxis& resized, const Dim& old_size, const Method& method,
                        DataType type) {
  const auto real = [&](const Dim& number) { return dim_scalar(graph, number, type); };
  const auto line = [&](const Dim& slope, const Dim& offset, const Dim& divisor) {
    return (iota(graph, resized.size, type) * real(slope) + real(offset)) / real(max(divisor, 1));
  };
  const auto& [above, below] = resized.scale;
  const std::string& name = method.transformation;
  if (name == "asymmetric") return line(below, 0, above);
  if (name == "tf_half_pixel_for_nn") return line(2 * below, below, 2 * above);
  if (name == "half_pixel") return line(2 * below, below - above, 2 * above);
  if (name == "pytorch_half_pixel") return line(2 * below, (below - above) * less(1, resized.size), 2 * above);
  if (name == "half_pixel_symmetric") {
    return line(2 * below, (old_size - 1) * above - (resized.size - 1) * below, 2 * above);
  }
  // By the rounded size, as in PyTorch and ONNX Runtime. ONNX's reference has the unrounded one, and misses the corner.
  const Expr stretched = line(old_size - 1, 0, resized.size - 1);
  if (name == "align_corners") return stretched;
  const Expr middle = real((old_size - 1) * equal(resized.size, 1)) / 2;
  const Expr start = cast(resized.crop_start, type);
  return start * real(old_size - 1) + (stretched + middle) * (cast(resized.crop_end, type) - start);
}

/// Whether each old element just appears a whole number of times in a row.
bool repeats_elements(const ResizedAxis& resized, const Dim& old_size, const Method& method) {
  const Dim times = floor_div(resized.size, old_size);
  if (!times.is_constant() || times * resized.scale.below != resized.scale.above) return false;
  if (times == 1 && method.transformation != "tf_half_pixel_for_nn" && !resized.crop_start) return true;
  if (method.filter != Filter::nearest) return false;
  if (method.transformation == "asymmetric") return method.rounding.empty() || method.rounding == "floor";
  return method.transformation.ends_with("half_pixel") && method.rounding.starts_with("round");
}

Expr repeat_elements(Expr x, const ResizedAxis& resized) {
  Dims repeated = x.shape();
  repeated.insert(repeated.begin() + resized.axis + 1, floor_div(resized.size, x.dim(resized.axis)));
  Dims shape = x.shape();
  shape[resized.axis] = resized.size;
  return reshape(broadcast_to(unsqueeze(x, resized.axis + 1), repeated), shape);
}

Expr nearest(Expr coordinates, const ResizedAxis& resized, const std::string& rounding) {
  if (rounding == "round_prefer_floor") return map(Scalar::ceil, coordinates - 0.5);
  if (rounding == "round_prefer_ceil") return map(Scalar::floor, coordinates + 0.5);
  const bool up = rounding.empty() ? less(resized.scale.above, resized.scale.below) == 1 : rounding == "ceil";
  return map(up ? Scalar::ceil : Scalar::floor, coordinates);
}

Expr filtered(Expr x, Expr coordinates, const ResizedAxis& resized, const Method& method) {
  ir::Graph& graph = x.graph();
  const auto real = [&](const Dim& number) { return dim_scalar(graph, number, x.element()); };
  const int axis = resized.axis;
  // Against aliasing, the filter is stretched as far as the axis shrinks.
  const Dim above = max(resized.scale.above, 1);
  const Fraction stretch = method.antialias ? Fraction{max(resized.scale.below, above), above} : Fraction{1};
  const Dim reach = ceil_div((method.filter == Filter::cubic ? 2 : 1) * stretch.above, stretch.below);

  const Expr centres = unsqueeze(coordinates, 1);
  const Expr places = map(Scalar::floor, centres) + (iota(graph, 2 * reach, x.element()) - real(reach - 1));
  const Expr distances = map(Scalar::abs, places - centres) * (real(stretch.below) / real(stretch.above));
  Expr weights = filter_weight(method.filter, distances, method.sharpness);
  if (method.exclude_outside) {
    weights = select(map(Scalar::bit_and, places >= 0, places < real(x.dim(axis))), weights, scalar_like(x, 0));
  }
  if (method.exclude_outside || method.antialias) weights = weights / reduce(weights, {1}, "add");
  const Expr indices = clamped_index(places, x.dim(axis));

  if (method.antialias) {
    weights = reshape(weights, joined(weights.shape(), Dims(x.rank() - axis - 1, 1)));
    // The outer taps can lie beyond the filter, and 0 times an infinity there would be NaN.
    const Expr taps = select(map(Scalar::equal, weights, 0), scalar_like(x, 0), gather(x, indices, axis));
    return reduce(taps * weights, {axis + 1}, "add", false);
  }
  Exprs terms;
  for (std::int64_t tap = 0; tap < 2 * reach.constant(); ++tap) {
    terms.push_back(gather(x, take(indices, 1, tap), axis) * along_axis(take(weights, 1, tap), axis, x.rank()));
  }
  return combine(Scalar::add, terms);
}

Expr resize_axes(const Call& call, std::vector<ResizedAxis> axes, const Method& method) {
  const Expr input = call.input(0);
  const DataType type = input.element();
  const DataType real_type = type == DataType::float64 ? type : DataType::float32;
  if (method.filter != Filter::nearest && !is_float(type) && !is_integer(type)) {
    invalid("cannot interpolate between values of type {}; use the mode 'nearest'", type);
  }
  // The last axis is the dearest to gather from, so it goes first, while an image that grows is still small.
  std::ranges::sort(axes, std::greater<>(), &ResizedAxis::axis);
  Expr x = input;
  for (const ResizedAxis& resized : axes) {
    const Dim& old_size = input.dim(resized.axis);
    call.require(less_equal(0, resized.size) * max(less(0, old_size), equal(resized.size, 0)),
                 "an axis of size {} cannot be resized to {}", {old_size, resized.size});
    if (repeats_elements(resized, old_size, method)) {
      x = repeat_elements(x, resized);
      continue;
    }
    const Expr coordinates = source_coordinates(call.graph(), resized, old_size, method, real_type);
    x = method.filter == Filter::nearest
            ? gather(x, clamped_index(nearest(coordinates, resized, method.rounding), old_size), resized.axis)
            : filtered(cast(x, real_type), coordinates, resized, method);
    if (resized.crop_start) {
      const Expr last = dim_scalar(call.graph(), old_size - 1, real_type);
      const Expr inside = map(Scalar::bit_and, coordinates >= 0, coordinates <= last);
      x = select(along_axis(inside, resized.axis, x.rank()), x, scalar_like(x, method.extrapolation));
    }
  }
  return x.element() != type && is_integer(type) ? saturated(map(Scalar::round, x), type) : cast(x, type);
}

Filter read_filter(Call& call) {
  const std::string mode = call.choice("mode", {"nearest", "linear", "bilinear", "cubic"});
  return mode == "nearest" ? Filter::nearest : mode == "cubic" ? Filter::cubic : Filter::linear;
}

/// Also Resize of opset 10.
Expr upsample(Call& call) {
  const Expr x = call.input(0);
  const std::vector<double> scales =
      call.opset() < 7   ? std::vector<double>{1, 1, call.real("height_scale"), call.real("width_scale")}
      : call.opset() < 9 ? call.reals("scales")
                         : to_doubles(call.static_tensor(1));
  return resize_axes(call, from_scales(x, axis_range(0, x.rank()), scales), {.filter = read_filter(call)});
}

Expr resize(Call& call) {
  const Expr x = call.input(0);
  const Method method{
      .filter = read_filter(call),
      .transformation = call.choice("coordinate_transformation_mode",
                                    {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                     "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}),
      .rounding = call.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}),
      .sharpness = call.real("cubic_coeff_a", -0.75),
      .antialias = call.flag("antialias"),
      .exclude_outside = call.flag("exclude_outside"),
      .extrapolation = call.real("extrapolation_value", 0)};
  const Ints axes = normalise_axes(call.ints("axes", axis_range(0, x.rank())), x.rank());
  const std::string policy = call.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});

  const auto is_given = [&](std::size_t index) {
    return call.has_input(index) && call.static_shape(index) != Shape{0};
  };
  if (is_given(2) == is_given(3)) invalid("expected either scales or sizes");
  std::vector<ResizedAxis> resized = is_given(2) ? from_scales(x, axes, to_doubles(call.static_tensor(2)))
                                                 : from_sizes(x, axes, call.dims(3, false), policy);
  if (method.transformation == "tf_crop_and_resize") {
    if (!call.has_input(1)) invalid("tf_crop_and_resize needs the input roi");
    const std::int64_t count = std::ssize(axes);
    const Expr region = with_shape(call, call.input(1), {2 * count}, "roi");
    for (std::int64_t index = 0; index < count; ++index) {
      resized[index].crop_start = take(region, 0, index);
      resized[index].crop_end = take(region, 0, count + index);
    }
  }
  return resize_axes(call, std::move(resized), method);
}

const Family family("Resizing", [](Registry& registry) {
  registry.add("Resize", 10, upsample);
  registry.add("Resize", 11, resize).note = "align_corners with scales uses the rounded size, as ONNX Runtime does";
  registry.add("Upsample", 1, upsample);
});

}  // namespace
}  // namespace propfan::onnx
