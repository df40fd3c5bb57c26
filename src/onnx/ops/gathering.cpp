// Operators that read a tensor at given positions, or find positions in it.
#include "onnx/ops/common.h"

namespace propfan::onnx {
namespace {

Expr flat(Expr x) { return reshape(x, {product(x.shape())}); }

Expr gather_slices(Call& call) {
  const Expr x = call.input(0);
  const Expr indices = call.input(1);
  const int axis = call.axis("axis", 0, x.rank());
  if (indices.rank() > 0 || !indices.is(ir::Op::Constant)) return gather(x, indices, axis);
  // A slice needs no copy, and no check on the device.
  const Dim index = call.dim(1);
  const Dim& size = x.dim(axis);
  call.require(less(index, size) * less_equal(-size, index), "index {} is out of range for an axis of size {}",
               {index, size});
  return squeeze(slice_axis(x, axis, index.constant() < 0 ? size + index : index, 1), axis);
}

Expr gather_elements(Call& call) {
  const Expr x = call.input(0);
  return gather(flat(x), element_positions(x.shape(), call.input(1), call.axis("axis", 0, x.rank())), 0);
}

Expr gather_tuples(Call& call) {
  const Expr x = call.input(0);
  const std::int64_t length = call.static_size(1, -1);
  const int batch_axes = call.axis("batch_dims", 0, x.rank());
  const Expr positions = tuple_positions(x.shape(), call.input(1), batch_axes);
  const int indexed = batch_axes + static_cast<int>(length);
  Dims rows = dims_between(x, indexed, x.rank());
  rows.insert(rows.begin(), product(dims_between(x, 0, indexed)));
  return gather(reshape(x, rows), positions, 0);
}

Expr non_zero(Call& call) {
  const Expr x = call.input(0);
  ir::Graph& graph = call.graph();
  const Expr mask = x.element() == DataType::boolean ? x : map(Scalar::logical_not, map(Scalar::equal, x, 0));
  // Before opset 11 had Range, exporters wrote `arange` as the NonZero of ones.
  const bool all = uniform_value(x).value_or(0) != 0;
  const Expr places = unsqueeze(all ? iota(graph, product(x.shape())) : true_positions(flat(mask)), 0);
  if (x.rank() == 0) return slice_axis(places, 0, 0, 0);
  if (x.rank() == 1) return places;
  const auto column = [&](const Dims& values) { return unsqueeze(dims_tensor(graph, values), 1); };
  return map(Scalar::fmod, places / column(dense_strides(x.shape())), column(x.shape()));
}

const Family family("Gathering", [](Registry& registry) {
  registry.add("Gather", 1, gather_slices);
  registry.add("GatherElements", 11, gather_elements);
  registry.add("GatherND", 11, gather_tuples);
  registry.add("NonZero", 9, non_zero);
});

}  // namespace
}  // namespace propfan::onnx
