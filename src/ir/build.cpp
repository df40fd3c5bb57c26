// The functions that lowerings and rewrites build with.
#include "ir/build.h"

#include <algorithm>
#include <numeric>

#include "core/types.h"
#include "ir/shape_rules.h"
#include "ir/simplify.h"

namespace propfan::ir {
namespace {

using std::int64_t;
using std::size_t;

size_t axis_of(Expr x, int64_t axis) { return static_cast<size_t>(normalise_axis(axis, x.rank())); }

Attributes along(Expr x, int64_t axis) { return Attributes().set_int("axis", normalise_axis(axis, x.rank())); }

/// For nodes with at least one operand.
Expr emit_on(Op op, Exprs inputs, Attributes attributes = {}) {
  if (inputs.empty() || !inputs[0]) fail(ErrorCode::invalid_model, "{} lacks an operand", to_string(op));
  Graph& graph = inputs[0].graph();
  return emit(graph, op, std::move(inputs), std::move(attributes));
}

Dims with_rank(Dims shape, size_t rank) {
  if (shape.size() < rank) shape.insert(shape.begin(), rank - shape.size(), 1);
  return shape;
}

}  // namespace

Expr emit(Graph& graph, Op op, Exprs inputs, Attributes attributes) {
  std::vector<Type> types = infer_types(graph, op, inputs, attributes);
  const Proposal proposal{graph, op, inputs, attributes, types.at(0)};
  Expr result = fold_known_values(proposal);
  if (!result) result = op == Op::Map ? simplify_map(proposal) : simplify_movement(proposal);
  return result ? result : graph.add(op, std::move(inputs), std::move(attributes), std::move(types)).result();
}

int normalise_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail(ErrorCode::invalid_model, "axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Expr constant(Graph& graph, const Tensor& value) {
  return graph.add(Op::Constant, {}, Attributes().set_tensor("value", value)).result();
}

Expr scalar(Graph& graph, DataType type, double number) {
  return constant(graph, type == DataType::string ? zeros(type, {}) : make_tensor(type, {}, {number}));
}

Expr scalar_like(Expr like, double number) {
  const DataType type = like.element();
  return scalar(like.graph(), type, number);
}

Expr dims_tensor(Graph& graph, const Dims& values, DataType type, const std::optional<Shape>& shape) {
  const Shape sizes = shape.value_or(Shape{std::ssize(values)});
  if (is_static(values)) return constant(graph, make_integers(type, sizes, evaluate(values, {})));
  const DataType held = type == DataType::int32 || type == DataType::boolean ? type : DataType::int64;
  const Attributes attributes = Attributes().set_dims("values", values).set_ints("shape", sizes).set_type("type", held);
  return cast(emit(graph, Op::Dims, {}, attributes), type);
}

Expr dim_scalar(Graph& graph, const Dim& value, DataType type) { return dims_tensor(graph, {value}, type, Shape{}); }

Expr iota(Graph& graph, const Dim& size, DataType type) {
  return emit(graph, Op::Iota, {}, Attributes().set_dim("size", size).set_type("type", type));
}

Expr iota_along(Graph& graph, const Dim& size, int axis, int rank, DataType type) {
  Dims shape(static_cast<size_t>(rank), 1);
  shape[static_cast<size_t>(normalise_axis(axis, rank))] = size;
  return reshape(iota(graph, size, type), shape);
}

Expr random(Graph& graph, const Dims& shape, bool normal, int64_t stream) {
  return emit(graph, Op::Random, {},
              Attributes().set_dims("shape", shape).set_int("normal", normal ? 1 : 0).set_int("stream", stream));
}

Expr unbroadcast(Expr x) { return x.is(Op::Broadcast) ? x->inputs[0] : x; }

std::optional<double> uniform_value(Expr x) {
  x = unbroadcast(x);
  if (!x.is(Op::Constant) || x.element() == DataType::string) return std::nullopt;
  if (product(x.shape()) == 1) return to_doubles(x->attributes.tensor("value"))[0];
  // The broadcast of a small integer has become a constant of its own.
  const std::optional<Dims> values = known_values(x);
  if (!values || values->empty() || std::ranges::count(*values, values->front()) != std::ssize(*values))
    return std::nullopt;
  return static_cast<double>(values->front().constant());
}

Expr map(Scalar op, Exprs operands) {
  Dims shape;
  for (const Expr& operand : operands) {
    const Dims& own = operand.shape();
    shape = broadcast_shapes(operand.graph(), shape, own);
  }
  for (Expr& operand : operands) operand = broadcast_to(operand, shape);
  return emit_on(Op::Map, std::move(operands), Attributes().set_text("op", to_string(op)));
}

Expr map(Scalar op, Expr x) { return map(op, Exprs{x}); }
Expr map(Scalar op, Expr a, Expr b) { return map(op, Exprs{a, b}); }
Expr map(Scalar op, Expr a, double b) { return map(op, a, scalar_like(a, b)); }
Expr map(Scalar op, double a, Expr b) { return map(op, scalar_like(b, a), b); }
Expr select(Expr condition, Expr a, Expr b) { return map(Scalar::select, {condition, a, b}); }

Expr cast(Expr x, DataType type, bool saturate) {
  if (x.element() == type) return x;
  const bool matters = is_float(type) && bit_width(type) <= 8;
  return emit_on(
      Op::Map, {x},
      Attributes().set_text("op", "cast").set_type("type", type).set_int("saturate", saturate || !matters ? 1 : 0));
}

Expr bitcast(Expr x, DataType type) {
  return x.element() == type ? x : emit_on(Op::Map, {x}, Attributes().set_text("op", "bitcast").set_type("type", type));
}

Expr check_index(Expr index, const Dim& size) {
  index = cast(index, DataType::int64);
  return map(Scalar::check_index, index, dim_scalar(index.graph(), size));
}

Expr reshape(Expr x, const Dims& shape) { return emit_on(Op::Reshape, {x}, Attributes().set_dims("shape", shape)); }

Expr unsqueeze(Expr x, int64_t axis) {
  Dims shape = x.shape();
  shape.insert(shape.begin() + normalise_axis(axis, x.rank() + 1), 1);
  return reshape(x, shape);
}

Expr squeeze(Expr x, int64_t axis) {
  Dims shape = x.shape();
  x.graph().require(equal(x.dim(axis), 1), "cannot squeeze axis {} of size {}", {axis, x.dim(axis)});
  shape.erase(shape.begin() + normalise_axis(axis, x.rank()));
  return reshape(x, shape);
}

Expr transpose(Expr x, const Ints& permutation) {
  return emit_on(Op::Transpose, {x}, Attributes().set_ints("permutation", permutation));
}

Expr move_axis(Expr x, int64_t from, int64_t to) {
  Ints permutation(x.shape().size());
  std::iota(permutation.begin(), permutation.end(), 0);
  const int moved = normalise_axis(from, x.rank());
  permutation.erase(permutation.begin() + moved);
  permutation.insert(permutation.begin() + normalise_axis(to, x.rank()), moved);
  return transpose(x, permutation);
}

Dims broadcast_shapes(Graph& graph, const Dims& a, const Dims& b) {
  Dims shape = with_rank(a, b.size());
  const Dims other = with_rank(b, a.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Dim size = broadcast(shape[axis], other[axis]);
    for (const Dim& own : {shape[axis], other[axis]}) {
      graph.require(max(equal(own, size), equal(own, 1)), "cannot broadcast the sizes {} and {} on axis {}",
                    {shape[axis], other[axis], static_cast<int64_t>(axis)});
    }
    shape[axis] = size;
  }
  return shape;
}

Expr broadcast_to(Expr x, const Dims& shape) {
  if (x.shape() == shape) return x;
  if (x.shape().size() > shape.size()) {
    fail(ErrorCode::invalid_model, "cannot broadcast {} to {}", to_string(x.shape()), to_string(shape));
  }
  return emit_on(Op::Broadcast, {reshape(x, with_rank(x.shape(), shape.size()))},
                 Attributes().set_dims("shape", shape));
}

Expr slice(Expr x, const Dims& starts, const Dims& shape, const Ints& steps) {
  return emit_on(Op::Slice, {x},
                 Attributes().set_dims("starts", starts).set_dims("shape", shape).set_ints("steps", steps));
}

Expr slice_axis(Expr x, int64_t axis, const Dim& start, const Dim& size, int64_t step) {
  Dims shape = x.shape();
  Dims starts(shape.size());
  Ints steps(shape.size(), 1);
  const size_t chosen = axis_of(x, axis);
  starts[chosen] = start;
  shape[chosen] = size;
  steps[chosen] = step;
  return slice(x, starts, shape, steps);
}

Expr reverse(Expr x, int64_t axis) { return slice_axis(x, axis, x.dim(axis) - 1, x.dim(axis), -1); }

Expr pad(Expr x, const Dims& before, const Dims& after, Expr fill) {
  const size_t rank = x.shape().size();
  if (before.size() != rank || after.size() != rank) {
    fail(ErrorCode::invalid_model, "padding needs two amounts for each of the {} axes", rank);
  }
  Dims added_before;
  Dims added_after;
  Dims starts;
  Dims shape;
  for (size_t axis = 0; axis < rank; ++axis) {
    added_before.push_back(max(before[axis], 0));
    added_after.push_back(max(after[axis], 0));
    starts.push_back(added_before.back() - before[axis]);
    shape.push_back(x.shape()[axis] + before[axis] + after[axis]);
  }
  const Expr padded = emit_on(Op::Pad, {x, fill ? reshape(fill, {}) : scalar_like(x, 0)},
                              Attributes().set_dims("before", added_before).set_dims("after", added_after));
  return slice(padded, starts, shape, Ints(rank, 1));
}

Expr concat(const Exprs& parts, int64_t axis) {
  return emit_on(Op::Concat, parts, along(parts.empty() ? Expr{} : parts[0], axis));
}

Expr gather(Expr x, Expr indices, int64_t axis) { return emit_on(Op::Gather, {x, indices}, along(x, axis)); }

Expr scatter(Expr x, Expr rows, Expr updates, std::string_view op) {
  return emit_on(Op::Scatter, {x, cast(rows, DataType::int64), updates}, Attributes().set_text("op", op));
}

Expr reduce(Expr x, const Ints& axes, std::string_view op, bool keep_axes) {
  Ints sorted;
  Dims kept;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count_if(axes, [&](int64_t given) { return normalise_axis(given, x.rank()) == axis; }) > 0) {
      sorted.push_back(axis);
    } else {
      kept.push_back(x.dim(axis));
    }
  }
  const Expr result = emit_on(Op::Reduce, {x}, Attributes().set_ints("axes", sorted).set_text("op", op));
  return keep_axes ? result : reshape(result, kept);
}

Expr arg_reduce(Expr x, int64_t axis, std::string_view op, bool last) {
  return emit_on(Op::ArgReduce, {x}, along(x, axis).set_text("op", op).set_int("last", last ? 1 : 0));
}

Expr prefix_scan(Expr x, int64_t axis, std::string_view op) {
  return emit_on(Op::PrefixScan, {x}, along(x, axis).set_text("op", op));
}

std::pair<Expr, Expr> sort(Expr x, const Dim& count, bool descending) {
  const Node& node =
      x.graph().add(Op::Sort, {x}, Attributes().set_dim("count", count).set_int("descending", descending ? 1 : 0));
  return {node.result(0), node.result(1)};
}

Expr suppress(Expr boxes, Expr valid, Expr limit) { return emit_on(Op::Suppress, {boxes, valid, limit}); }

Sliding Sliding::of(const Node& node) {
  const Attributes& all = node.attributes;
  return {all.ints("strides"), all.ints("dilations"), all.dims("before"), all.dims("after")};
}

Attributes Sliding::attributes() const {
  return Attributes()
      .set_ints("strides", strides)
      .set_ints("dilations", dilations)
      .set_dims("before", before)
      .set_dims("after", after);
}

Expr window(Expr x, std::string_view op, const Ints& kernel, const Sliding& sliding) {
  return emit_on(Op::Window, {x}, sliding.attributes().set_text("op", op).set_ints("kernel", kernel));
}

Expr conv(Expr x, Expr weights, const Sliding& sliding, int64_t groups) {
  return emit_on(Op::Conv, {x, weights}, sliding.attributes().set_int("groups", groups));
}

Expr conv_transpose(Expr x, Expr weights, const Sliding& sliding, int64_t groups) {
  return emit_on(Op::ConvTranspose, {x, weights}, sliding.attributes().set_int("groups", groups));
}

Expr matmul(Expr a, Expr b) {
  if (a.rank() == 0 || b.rank() == 0) fail(ErrorCode::invalid_model, "a matrix product cannot take a scalar");
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, 1)), -1);
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b), -2);
  const Dims a_batch(a.shape().begin(), a.shape().end() - 2);
  const Dims b_batch(b.shape().begin(), b.shape().end() - 2);
  const Dims batch = broadcast_shapes(a.graph(), a_batch, b_batch);
  const auto batched = [&](Expr x) {
    Dims shape = batch;
    shape.insert(shape.end(), x.shape().end() - 2, x.shape().end());
    return broadcast_to(x, shape);
  };
  return emit_on(Op::MatMul, {batched(a), product(b_batch) == 1 ? reshape(b, {b.dim(-2), b.dim(-1)}) : batched(b)});
}

Expr norm(Expr x, Expr scale, Expr bias, double epsilon, bool centre) {
  return emit_on(Op::Norm, {x, scale, bias},
                 Attributes().set_real("epsilon", epsilon).set_int("centre", centre ? 1 : 0));
}

Expr softmax(Expr x, int64_t axis, bool log) {
  return emit_on(Op::Softmax, {x}, along(x, axis).set_int("log", log ? 1 : 0));
}

Expr attention(Expr q, Expr k, Expr v, Expr mask, double scale, bool causal, bool zero_empty_rows) {
  if (mask) {
    mask = unbroadcast(mask);
    Dims shape = {q.dim(0), q.dim(2), q.dim(1), k.dim(1)};
    const Dims own = with_rank(mask.shape(), shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (own[axis] == 1) shape[axis] = 1;
    }
    mask = broadcast_to(mask, shape);
  }
  return emit_on(Op::Attention, {q, k, v, mask},
                 Attributes()
                     .set_real("scale", scale)
                     .set_int("causal", causal ? 1 : 0)
                     .set_int("zero_empty_rows", zero_empty_rows ? 1 : 0));
}

}  // namespace propfan::ir
