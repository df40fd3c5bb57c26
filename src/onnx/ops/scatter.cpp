// Operators that write into a copy of a tensor. Each views it as a matrix, and works out which rows to write.
#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

std::string read_reduction(Call& call) {
  const std::string name = call.choice("reduction", {"none", "add", "mul", "max", "min"});
  return name == "none" ? "assign" : name;
}

/// Writes at `positions` among the axes of `data` that come before `axis`.
Expr scatter_at(Expr data, int axis, Expr positions, Expr updates, std::string op = "assign") {
  if (data.element() == DataType::string && op != "assign")
    unsupported("combining strings with '{}' is not supported", op);
  if (data.element() == DataType::boolean && op != "assign") op = op == "add" || op == "max" ? "max" : "min";
  const Expr matrix = flatten_at(data, axis);
  const Dim count = product(positions.shape());
  return reshape(scatter(matrix, reshape(positions, {count}), reshape(updates, {count, matrix.dim(1)}), op),
                 data.shape());
}

Expr scatter_elements(Call& call) {
  const Expr data = call.input(0);
  const Expr indices = call.input(1, data.rank());
  const Expr updates = with_shape(call, call.input(2), indices.shape(), "updates");
  const Expr positions = element_positions(data.shape(), indices, call.axis("axis", 0, data.rank()));
  return scatter_at(data, data.rank(), positions, updates, read_reduction(call));
}

Expr scatter_nd(Call& call) {
  const Expr data = call.input(0);
  const std::int64_t depth = call.static_size(1, -1);
  if (depth > data.rank()) invalid("indices of {} coordinates do not fit data of rank {}", depth, data.rank());
  const Expr indices = call.input(1);
  const int axis = static_cast<int>(depth);
  const Dims shape = joined(dims_between(indices, 0, indices.rank() - 1), dims_between(data, axis, data.rank()));
  const Expr updates = with_shape(call, call.input(2), shape, "updates");
  return scatter_at(data, axis, tuple_positions(data.shape(), indices), updates, read_reduction(call));
}

Expr tensor_scatter(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr cache = call.input(0);
  const int axis = call.axis("axis", -2, cache.rank());
  if (axis == 0) invalid("the sequence axis cannot be the batch axis");
  const Dim& capacity = cache.dim(axis);
  Dims shape = cache.shape();
  shape[axis] = call.input(1, cache.rank()).dim(axis);
  const Expr update = with_shape(call, call.input(1), shape, "update");
  call.require(less_equal(shape[axis], capacity), "an update of length {} does not fit a cache of length {}",
               {shape[axis], capacity});

  Expr place = iota_along(graph, shape[axis], 2, 3);
  if (call.has_input(2)) place = place + along_axis(with_shape(call, call.input(2), {shape[0]}, "write_indices"), 0, 3);
  const bool circular = call.choice("mode", {"linear", "circular"}) == "circular";
  place = circular ? map(Scalar::mod, place, dim_scalar(graph, capacity)) : check_index(place, capacity);
  const Dim between = product(dims_between(cache, 1, axis));
  const Expr line = reshape(iota(graph, shape[0] * between), {shape[0], between, 1});
  return scatter_at(cache, axis + 1, line * dim_scalar(graph, capacity) + place, update);
}

Expr max_unpool(Call& call) {
  const Expr x = call.input(0);
  const Ints kernel = call.ints("kernel_shape");
  if (std::ssize(kernel) != x.rank() - 2) invalid("kernel_shape does not fit an input of rank {}", x.rank());
  const ir::Sliding sliding = read_sliding(call, dims_between(x, 2, x.rank()), kernel);
  Dims shape = x.shape();
  for (std::size_t axis = 0; axis < kernel.size(); ++axis) {
    shape[axis + 2] =
        (shape[axis + 2] - 1) * sliding.strides[axis] + kernel[axis] - sliding.before[axis] - sliding.after[axis];
  }
  const Expr indices = with_shape(call, call.input(1), x.shape(), "indices");
  const Expr result = scatter_at(broadcast_to(scalar_like(x, 0), shape), x.rank(), indices, x);
  if (!call.has_input(2)) return result;

  // As in ONNX's own tests, the indices count through the inferred shape, and output_shape only pads the result.
  Dims growth = call.dims(2);
  if (growth.size() != shape.size()) invalid("output_shape has {} sizes; expected {}", growth.size(), shape.size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) growth[axis] = growth[axis] - shape[axis];
  return pad(result, Dims(shape.size(), 0), growth);
}

Expr col2im(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr x = call.input(0, 3);
  const Dims image = call.dims(1, false);
  const Ints block = call.static_ints(2);
  if (block.size() != image.size()) invalid("block_shape and image_shape differ in length");
  const ir::Sliding sliding = read_sliding(call, image, block);
  const int axes = static_cast<int>(image.size());

  // Blocks add into the padded image; `position` has the axes [tap…, block…].
  Dims padded;
  Expr position = ir::scalar(graph, DataType::int64, 0);
  for (int axis = 0; axis < axes; ++axis) {
    padded.push_back(image[axis] + sliding.before[axis] + sliding.after[axis]);
    const Dim room = padded[axis] - sliding.dilations[axis] * (block[axis] - 1) - 1;
    call.require(less_equal(0, room), "a block does not fit the padded image's size {}", {padded[axis]});
    const Expr tap = iota_along(graph, block[axis], axis, 2 * axes) * dim_scalar(graph, sliding.dilations[axis]);
    const Expr start = iota_along(graph, floor_div(room, sliding.strides[axis]) + 1, axes + axis, 2 * axes) *
                       dim_scalar(graph, sliding.strides[axis]);
    position = position * dim_scalar(graph, padded[axis]) + tap + start;
  }
  position = flatten_at(position, axes);
  const Dim channels = floor_div(x.dim(1), position.dim(0));
  const Expr columns = with_shape(call, x, {x.dim(0), channels * position.dim(0), position.dim(1)}, "input");
  const Dims planes{x.dim(0), channels};
  const Expr updates = transpose(reshape(columns, {product(planes), product(position.shape())}), {1, 0});
  const Expr sums = scatter_at(broadcast_to(scalar_like(x, 0), joined(padded, planes)), axes, position, updates, "add");
  const Expr cropped = slice(sums, joined(sliding.before, {0, 0}), joined(image, planes), Ints(axes + 2, 1));
  return move_axis(move_axis(cropped, -1, 0), -1, 0);
}

const Family family("Scatters", [](Registry& registry) {
  registry.add("Col2Im", 18, col2im).note = "no strings";
  registry.add("MaxUnpool", 9, max_unpool);
  registry.add("Scatter", 9, scatter_elements);
  registry.add("ScatterElements", 11, scatter_elements).note = "no reduction of strings";
  registry.add("ScatterND", 11, scatter_nd).note = "no reduction of strings";
  registry.add("TensorScatter", 24, tensor_scatter);
});

}  // namespace
}  // namespace propfan::onnx
