// Pieces that several families of operators share.
#include "onnx/ops/common.h"

#include <algorithm>

#include "eval/evaluate.h"

namespace propfan::onnx {
namespace {

Ints per_axis(Call& call, const char* name, std::size_t count, std::int64_t least) {
  constexpr std::int64_t kMost = std::int64_t{1} << 31;
  Ints values = call.ints(name, {});
  if (values.empty()) values.assign(count, least);
  if (values.size() != count) invalid("attribute '{}' needs {} values, but has {}", name, count, values.size());
  for (const std::int64_t value : values) {
    if (value < least || value > kMost) invalid("attribute '{}' holds {}, outside [{}, 2^31]", name, value, least);
  }
  return values;
}

std::string auto_pad(Call& call) {
  if (call.text("auto_pad", "").empty()) return "NOTSET";
  return call.choice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"});
}

Dim reach_of(std::int64_t kernel, std::int64_t dilation) { return (Dim(kernel) - 1) * dilation + 1; }

Expr times(Expr x, const Dim& factor) { return factor == 1 ? x : x * dim_scalar(x.graph(), factor); }

}  // namespace

Ints axis_range(std::int64_t first, std::int64_t last) {
  Ints axes;
  for (std::int64_t axis = first; axis < last; ++axis) axes.push_back(axis);
  return axes;
}

Ints normalise_axes(const Ints& axes, int rank) {
  Ints normalised;
  for (const std::int64_t axis : axes) {
    normalised.push_back(ir::normalise_axis(axis, rank));
    if (std::ranges::count(normalised, normalised.back()) > 1) invalid("axis {} is named twice", normalised.back());
  }
  return normalised;
}

Dims dims_between(Expr x, int first, int last) {
  if (first < 0 || first > last || last > x.rank()) invalid("the shape {} has too few axes", to_string(x.shape()));
  return {x.shape().begin() + first, x.shape().begin() + last};
}

Expr flatten_at(Expr x, int axis) {
  return reshape(x, {product(dims_between(x, 0, axis)), product(dims_between(x, axis, x.rank()))});
}

Expr along_axis(Expr vector, int axis, int rank) {
  Dims shape(rank, 1);
  shape[ir::normalise_axis(axis, rank)] = product(vector.shape());
  return reshape(vector, shape);
}

Expr widen(Expr x) { return is_float(x.element()) && bit_width(x.element()) < 32 ? cast(x, DataType::float32) : x; }

Expr clamp(Expr x, double low, double high) { return map(Scalar::min, map(Scalar::max, x, low), high); }

Moments moments(Expr x, const Ints& axes, bool centre) {
  const Expr mean = reduce(x, axes, "mean");
  const Expr centred = centre ? x - mean : x;
  return {mean, centred, reduce(centred * centred, axes, "mean")};
}

Expr channels_last(Expr x) {
  if (x.rank() < 3) invalid("expected batch, channel and spatial axes, but the shape is {}", to_string(x.shape()));
  return move_axis(x, 1, -1);
}

Expr channels_first(Expr x) { return move_axis(x, -1, 1); }

ir::Sliding read_sliding(Call& call, const Dims& sizes, const Ints& kernel) {
  const std::size_t count = sizes.size();
  if (kernel.size() != count)
    invalid("the kernel has {} axes, but the input has {} spatial ones", kernel.size(), count);
  ir::Sliding sliding{per_axis(call, "strides", count, 1), per_axis(call, "dilations", count, 1)};
  const Ints pads = per_axis(call, "pads", 2 * count, 0);
  const std::string mode = auto_pad(call);
  for (std::size_t i = 0; i < count; ++i) {
    Dim before = mode == "NOTSET" ? pads[i] : 0;
    Dim after = mode == "NOTSET" ? pads[count + i] : 0;
    if (mode.starts_with("SAME")) {
      const std::int64_t stride = sliding.strides[i];
      const Dim last_start = (ceil_div(sizes[i], stride) - 1) * stride;
      const Dim total = max(last_start + reach_of(kernel[i], sliding.dilations[i]) - sizes[i], 0);
      before = floor_div(mode == "SAME_UPPER" ? total : total + 1, 2);
      after = total - before;
    }
    sliding.before.push_back(before);
    sliding.after.push_back(after);
  }
  return sliding;
}

ir::Sliding apply_ceil_mode(Call& call, ir::Sliding sliding, const Dims& sizes, const Ints& kernel) {
  // With auto_pad, the specification's formulas give the same sizes in both modes.
  if (!call.flag("ceil_mode") || auto_pad(call) != "NOTSET") return sliding;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const std::int64_t stride = sliding.strides[i];
    const Dim reach = reach_of(kernel[i], sliding.dilations[i]);
    const Dim end = sliding.before[i] + sizes[i];
    Dim last_start = ceil_div(end + sliding.after[i] - reach, stride) * stride;
    // A window that would start in the padding at the end is dropped.
    const Dim can_start_there = less(reach, sliding.after[i] + stride);
    last_start = last_start - can_start_there * less_equal(end, last_start) * stride;
    sliding.after[i] = max(last_start + reach - end, 0);
  }
  return sliding;
}

Expr element_positions(const Dims& shape, Expr indices, int axis) {
  const int rank = indices.rank();
  if (rank != std::ssize(shape)) invalid("the data has rank {}, but the indices have rank {}", shape.size(), rank);
  ir::Graph& graph = indices.graph();
  const Dims strides = dense_strides(shape);
  Expr positions = times(check_index(indices, shape[axis]), strides[axis]);
  for (int other = 0; other < rank; ++other) {
    if (other == axis) continue;
    const Dim& size = indices.dim(other);
    graph.require(less_equal(size, shape[other]), "on axis {} the indices have size {}, but the data only {}",
                  {other, size, shape[other]});
    if (size != 1) positions = positions + times(iota_along(graph, size, other, rank), strides[other]);
  }
  return positions;
}

Expr tuple_positions(const Dims& shape, Expr indices, int batch_axes) {
  if (batch_axes < 0 || batch_axes >= indices.rank()) {
    invalid("{} batch axes do not fit indices of rank {}", batch_axes, indices.rank());
  }
  const std::int64_t length = indices.dim(-1).constant();
  if (batch_axes + length > std::ssize(shape)) {
    invalid("{} batch axes and {} indices do not fit data of rank {}", batch_axes, length, shape.size());
  }
  ir::Graph& graph = indices.graph();
  const int rank = indices.rank() - 1;
  const Dims strides = dense_strides(Dims(shape.begin(), shape.begin() + batch_axes + length));
  Expr positions;
  for (int axis = 0; axis < std::ssize(strides); ++axis) {
    Expr index;
    if (axis < batch_axes) {
      graph.require(equal(indices.dim(axis), shape[axis]),
                    "batch axis {} has size {} in the data and {} in the indices",
                    {axis, shape[axis], indices.dim(axis)});
      index = iota_along(graph, indices.dim(axis), axis, rank);
    } else {
      index = check_index(squeeze(slice_axis(indices, -1, axis - batch_axes, 1), -1), shape[axis]);
    }
    positions = positions ? positions + times(index, strides[axis]) : times(index, strides[axis]);
  }
  return broadcast_to(positions ? positions : dim_scalar(graph, 0), dims_between(indices, 0, rank));
}

Expr true_positions(Expr mask) {
  ir::Graph& graph = mask.graph();
  const Dim& size = mask.dim(0);
  const Expr places = iota(graph, size);
  const Expr ones = cast(mask, DataType::int64);
  const Expr total = reduce(ones, {0}, "add", false);
  const std::optional<Tensor> known = eval::constant_value(total);
  const Dim count = known ? Dim(to_integers(*known)[0]) : read_dims(total, false)[0];
  // A stable partition with the true places first, so that no two places are written to one row.
  const Expr seen = prefix_scan(ones, 0, "add");
  const Expr rows = select(mask, seen - 1, total + places - seen);
  const Expr column = unsqueeze(places, 1);
  return slice_axis(squeeze(scatter(column, rows, column), 1), 0, 0, count);
}

}  // namespace propfan::onnx
