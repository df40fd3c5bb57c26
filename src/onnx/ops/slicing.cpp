// Operators that cut tensors, join them, or put a border around them.
#include <algorithm>

#include "onnx/ops/common.h"

namespace propfan::onnx {
namespace {

/// Above the size of any axis, yet safe to do arithmetic with.
constexpr std::int64_t kBeyond = std::int64_t{1} << 48;

/// A slice's start or end as a position in [low, high].
Dim position(const Dim& index, const Dim& size, const Dim& low, const Dim& high) {
  if (index.lower() >= kBeyond) return high;
  if (index.upper() <= -kBeyond) return min(low, high);
  return min(max(index + select(less(index, 0), size, 0), low), high);
}

Expr strided_slice(Call& call) {
  const Expr x = call.input(0);
  const std::optional<Ints> given_axes = call.static_ints_or_attribute(3, "axes");
  const Dims firsts = call.opset() < 10 ? to_dims(call.ints("starts")) : call.dims(1);
  const Dims ends = call.opset() < 10 ? to_dims(call.ints("ends")) : call.dims(2);
  const Ints axes = normalise_axes(given_axes.value_or(axis_range(0, std::ssize(firsts))), x.rank());
  const Ints given_steps = call.has_input(4) ? call.static_ints(4) : Ints(firsts.size(), 1);
  if (ends.size() != firsts.size() || axes.size() != firsts.size() || given_steps.size() != firsts.size()) {
    invalid("it has {} starts, {} ends, {} axes and {} steps", firsts.size(), ends.size(), axes.size(),
            given_steps.size());
  }
  Dims starts(x.rank());
  Dims shape = x.shape();
  Ints steps(x.rank(), 1);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t step = std::clamp(given_steps[i], -kBeyond, kBeyond);
    if (step == 0) invalid("the step on axis {} is 0", axes[i]);
    const Dim& size = x.dim(axes[i]);
    const Dim high = step > 0 ? size : size - 1;
    const Dim start = position(firsts[i], size, 0, high);
    const Dim end = position(ends[i], size, step > 0 ? 0 : -1, high);
    starts[axes[i]] = start;
    shape[axes[i]] = ceil_div(max(step > 0 ? end - start : start - end, 0), std::abs(step));
    steps[axes[i]] = step;
  }
  return slice(x, starts, shape, steps);
}

Dims split_sizes(Call& call, const Dim& size) {
  const auto count = static_cast<std::int64_t>(call.output_count());
  if (call.integer("num_outputs", count) != count) invalid("attribute 'num_outputs' is not its {} outputs", count);
  if (call.has("split")) return to_dims(call.ints("split"));
  if (call.has_input(1)) return call.dims(1, false);
  if (call.opset() < 18) return Dims(count, floor_div(size, count));
  const Dim chunk = ceil_div(size, count);
  Dims sizes;
  for (std::int64_t i = 0; i < count; ++i) sizes.push_back(min(chunk, max(size - chunk * i, 0)));
  return sizes;
}

Exprs split(Call& call) {
  const Expr x = call.input(0);
  const int axis = call.axis("axis", 0, x.rank());
  const Dims sizes = split_sizes(call, x.dim(axis));
  if (sizes.size() != call.output_count()) invalid("it has {} sizes for {} outputs", sizes.size(), call.output_count());
  Dim total = 0;
  for (const Dim& size : sizes) total = total + size;
  call.require(equal(total, x.dim(axis)), "the parts add up to {}, but the axis has size {}", {total, x.dim(axis)});
  Exprs parts;
  Dim start = 0;
  for (const Dim& size : sizes) {
    parts.push_back(slice_axis(x, axis, start, size));
    start = start + size;
  }
  return parts;
}

/// Extends one axis with its own elements.
Expr extend(Expr x, int axis, const Dim& before, const Dim& after, const std::string& mode) {
  if (before == 0 && after == 0) return x;
  ir::Graph& graph = x.graph();
  const Dim size = x.dim(axis);
  graph.require(max(less(0, size), equal(before + after, 0)), "cannot extend axis {}, which is empty", {axis});
  const auto number = [&](const Dim& value) { return dim_scalar(graph, value); };
  const Expr places = iota(graph, before + size + after) - number(before);
  if (mode == "edge") return gather(x, map(Scalar::min, map(Scalar::max, places, 0), number(size - 1)), axis);
  if (mode == "wrap") return gather(x, map(Scalar::mod, places, number(size)), axis);
  const Expr period = number(max(2 * (size - 1), 1));
  const Expr phase = map(Scalar::mod, places, period);
  return gather(x, map(Scalar::min, phase, period - phase), axis);
}

Expr pad_borders(Call& call) {
  Expr x = call.input(0);
  const Ints axes = call.has_input(3) ? normalise_axes(call.static_ints(3), x.rank()) : axis_range(0, x.rank());
  const Dims pads = call.opset() < 11 ? to_dims(call.ints("pads")) : call.dims(1);
  if (pads.size() != 2 * axes.size()) invalid("it has {} pads for {} axes", pads.size(), axes.size());
  Dims before(x.rank());
  Dims after(x.rank());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = pads[i];
    after[axes[i]] = pads[axes.size() + i];
  }
  const double number = call.real("value", 0);
  const std::string mode = call.choice("mode", {"constant", "reflect", "edge", "wrap"});
  if (mode == "constant") {
    const bool has_fill = call.has_input(2) && product(call.input(2).shape()) != 0;
    return pad(x, before, after, has_fill ? call.scalar_input(2) : scalar_like(x, number));
  }
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim cut = max(-before[axis], 0);
    x = slice_axis(x, axis, cut, x.dim(axis) - cut + min(after[axis], 0));
    x = extend(x, axis, max(before[axis], 0), max(after[axis], 0), mode);
  }
  return x;
}

Expr centre_crop_pad(Call& call) {
  const Expr x = call.input(0);
  const Ints axes = normalise_axes(call.ints("axes", axis_range(0, x.rank())), x.rank());
  const Dims sizes = call.dims(1, false);
  if (sizes.size() != axes.size()) invalid("it has {} sizes for {} axes", sizes.size(), axes.size());
  Dims starts(x.rank());
  Dims kept = x.shape();
  Dims before(x.rank());
  Dims after(x.rank());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t axis = axes[i];
    kept[axis] = min(x.dim(axis), sizes[i]);
    starts[axis] = floor_div(x.dim(axis) - kept[axis], 2);
    before[axis] = floor_div(sizes[i] - kept[axis], 2);
    after[axis] = sizes[i] - kept[axis] - before[axis];
  }
  return pad(slice(x, starts, kept, Ints(x.rank(), 1)), before, after);
}

Expr triangle(Call& call) {
  const Expr x = call.input(0);
  ir::Graph& graph = call.graph();
  const Expr diagonal = call.has_input(1) ? call.scalar_input(1) : dim_scalar(graph, 0);
  const Expr offset = iota_along(graph, x.dim(-1), 1, 2) - iota_along(graph, x.dim(-2), 0, 2);
  return select(call.flag("upper", true) ? offset >= diagonal : offset <= diagonal, x, scalar_like(x, 0));
}

const Family family("Slicing and joining", [](Registry& registry) {
  registry.add("CenterCropPad", 18, centre_crop_pad);
  registry.add("Concat", 4, [](Call& call) { return concat(call.inputs(), call.integer("axis")); });
  registry.add("Pad", 2, pad_borders);
  registry.add("Slice", 1, strided_slice);
  registry.add("Split", 2, split);
  registry.add("Trilu", 14, triangle);
});

}  // namespace
}  // namespace propfan::onnx
