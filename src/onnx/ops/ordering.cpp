// Operators that sort, pick, count or accumulate along an axis.
#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

Exprs top_k(Call& call) {
  const Expr x = call.input(0);
  const int axis = call.axis("axis", -1, x.rank());
  const Dim count = call.opset() < 10 ? Dim(call.integer("k")) : call.dim(1, false);
  call.require(less_equal(0, count) * less_equal(count, x.dim(axis)), "K is {}; expected 0 to {}, the axis's size",
               {count, x.dim(axis)});
  call.ignore("sorted");
  const auto [values, indices] = sort(move_axis(x, axis, -1), count, call.flag("largest", true));
  return {move_axis(values, -1, axis), move_axis(indices, -1, axis)};
}

Expr accumulate(Call& call, std::string_view op, double identity) {
  Expr x = call.input(0);
  const int axis = ir::normalise_axis(call.static_int(1), x.rank());
  const bool backwards = call.flag("reverse");
  if (backwards) x = reverse(x, axis);
  if (call.flag("exclusive")) {
    Dims before(x.rank(), 0);
    before[axis] = 1;
    x = slice_axis(pad(x, before, Dims(x.rank(), 0), scalar_like(x, identity)), axis, 0, x.dim(axis));
  }
  x = prefix_scan(x, axis, op);
  return backwards ? reverse(x, axis) : x;
}

Expr compress(Call& call) {
  const Expr x = call.input(0);
  const Expr chosen = true_positions(call.input(1, 1));
  if (call.has("axis")) return gather(x, chosen, call.axis("axis", 0, x.rank()));
  return gather(reshape(x, {product(x.shape())}), chosen, 0);
}

Expr one_hot(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr values = with_shape(call, call.input(2), {2}, "values");
  const Dim depth = size_input(call, 1);
  Expr indices = cast(call.input(0), DataType::int64);
  const int axis = call.axis("axis", -1, indices.rank() + 1);
  indices = unsqueeze(select(indices < 0, indices + dim_scalar(graph, depth), indices), axis);
  const Expr is_on = map(Scalar::equal, indices, iota_along(graph, depth, axis, indices.rank()));
  return select(is_on, take(values, 0, 1), take(values, 0, 0));
}

Expr reverse_sequence(Call& call) {
  ir::Graph& graph = call.graph();
  const Expr x = call.input(0);
  const int batch_axis = call.axis("batch_axis", 1, x.rank());
  const int time_axis = call.axis("time_axis", 0, x.rank());
  if (batch_axis + time_axis != 1) invalid("of batch_axis and time_axis, one must be 0 and the other 1");
  const Expr lengths = along_axis(with_shape(call, call.input(1), {x.dim(batch_axis)}, "sequence_lens"), batch_axis, 2);
  const Expr time = iota_along(graph, x.dim(time_axis), time_axis, 2);
  const Expr source = select(time < lengths, lengths - 1 - time, time);
  const Expr rows = gather(flatten_at(x, 2), element_positions(dims_between(x, 0, 2), source, time_axis), 0);
  return reshape(rows, x.shape());
}

Exprs unique(Call& call) {
  Expr x = call.input(0);
  const int axis = call.has("axis") ? call.axis("axis", 0, x.rank()) : 0;
  if (!call.has("axis")) x = reshape(x, {product(x.shape())});
  const ir::Type per_value{DataType::int64, {call.graph().new_symbol()}};
  const Exprs found = on_host(call, "unique", {flatten_at(move_axis(x, axis, 0), 1)},
                              {per_value, {DataType::int64, {x.dim(axis)}}, per_value},
                              ir::Attributes().set_int("sorted", call.integer("sorted", 1)));
  return {gather(x, found[0], axis), found[0], found[1], found[2]};
}

const Family family("Ordering and selection", [](Registry& registry) {
  registry.add("Compress", 9, compress);
  registry.add("CumProd", 26, [](Call& call) { return accumulate(call, "mul", 1); });
  registry.add("CumSum", 11, [](Call& call) { return accumulate(call, "add", 0); });
  registry.add("OneHot", 9, one_hot);
  registry.add("ReverseSequence", 10, reverse_sequence);
  registry.add("TopK", 1, top_k);
  registry.add("Unique", 11, unique).note = runs_on_host;
});

}  // namespace
}  // namespace propfan::onnx
