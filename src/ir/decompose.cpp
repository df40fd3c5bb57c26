// The formulas of the composites.
#include "ir/decompose.h"

#include <algorithm>
#include <limits>

#include "core/types.h"
#include "ir/build.h"
#include "ir/quantised_rows.h"

namespace propfan::ir {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

Expr widened(Expr x) { return cast(x, compute_type(x.element())); }

Expr decompose_norm(const Node& node, const Exprs& inputs) {
  Expr x = widened(inputs[0]);
  if (node.attributes.flag("centre")) x = x - reduce(x, {-1}, "mean");
  x = x * map(Scalar::rsqrt, reduce(x * x, {-1}, "mean") + node.attributes.real("epsilon"));
  if (inputs.size() > 1 && inputs[1]) x = x * cast(inputs[1], x.element());
  if (inputs.size() > 2 && inputs[2]) x = x + cast(inputs[2], x.element());
  return x;
}

Expr decompose_softmax(const Node& node, Expr x) {
  const Ints axes = {node.attributes.integer("axis")};
  const Expr shifted = widened(x) - reduce(widened(x), axes, "max");
  const Expr powers = map(Scalar::exp, shifted);
  const Expr total = reduce(powers, axes, "add");
  return node.attributes.flag("log") ? shifted - map(Scalar::log, total) : powers / total;
}

/// [B, S, G, D] to [B, H, S, D].
Expr by_head(Expr x, const Dim& heads) {
  const Dims& shape = x.shape();
  const Expr groups = unsqueeze(transpose(widened(x), {0, 2, 1, 3}), 2);
  const Expr repeated = broadcast_to(groups, {shape[0], shape[2], floor_div(heads, shape[2]), shape[1], shape[3]});
  return reshape(repeated, {shape[0], heads, shape[1], shape[3]});
}

Expr decompose_attention(const Node& node, const Exprs& inputs) {
  Graph& graph = inputs[0].graph();
  const Dim heads = inputs[0].dim(2);
  const Dim queries = inputs[0].dim(1);
  const Dim keys = inputs[1].dim(1);
  Expr scores = matmul(by_head(inputs[0], heads), transpose(by_head(inputs[1], heads), {0, 1, 3, 2})) *
                node.attributes.real("scale");
  if (node.attributes.has("cap"))
    scores = map(Scalar::tanh, scores / node.attributes.real("cap")) * node.attributes.real("cap");
  if (inputs.size() > 3 && inputs[3]) {
    const Expr mask = cast(inputs[3], scores.element());
    scores = scores + mask;
    if (node.attributes.has("replacing")) scores = select(mask <= node.attributes.real("replacing"), mask, scores);
  }
  if (node.attributes.flag("causal")) {
    const Expr last_seen = iota_along(graph, queries, 0, 2) + dim_scalar(graph, keys - queries);
    scores = select(iota(graph, keys) <= last_seen, scores, scalar_like(scores, minus_infinity));
  }
  const Expr largest = reduce(scores, {-1}, "max");
  const Expr powers = map(Scalar::exp, scores - largest);
  Expr weights = powers / reduce(powers, {-1}, "add");
  if (node.attributes.has("zero_nan_rows")) {
    weights = select(map(Scalar::is_nan, weights), scalar_like(weights, 0), weights);
  } else if (node.attributes.flag("zero_empty_rows")) {
    weights = select(map(Scalar::equal, largest, minus_infinity), scalar_like(weights, 0), weights);
  }
  return transpose(matmul(weights, by_head(inputs[2], heads)), {0, 2, 1, 3});
}

/// A plain convolution, with the kernel reversed, over the input with stride - 1 zeros after each element.
Expr decompose_conv_transpose(const Node& node, Expr x, Expr weights) {
  const Sliding sliding = Sliding::of(node);
  const std::size_t count = sliding.strides.size();
  Sliding plain{Ints(count, 1), sliding.dilations, {}, {}};
  Dims crop_before(count + 2);
  Dims crop_after(count + 2);
  for (std::size_t i = 0; i < count; ++i) {
    const auto axis = static_cast<std::int64_t>(i) + 1;
    const std::int64_t stride = sliding.strides[i];
    Dims shape = x.shape();
    shape[i + 1] = shape[i + 1] * stride;
    Dims gaps(count + 3);
    gaps[i + 2] = stride - 1;
    x = reshape(pad(unsqueeze(x, axis + 1), Dims(count + 3), gaps), shape);
    weights = reverse(weights, axis);

    const Dim reach = (weights.dim(axis) - 1) * sliding.dilations[i];
    const Dim before = reach - sliding.before[i];
    const Dim after = reach - sliding.after[i] - (stride - 1);
    plain.before.push_back(max(before, 0));
    plain.after.push_back(max(after, 0));
    crop_before[i + 1] = before - plain.before.back();
    crop_after[i + 1] = after - plain.after.back();
  }
  return pad(conv(x, weights, plain, node.attributes.integer("groups")), crop_before, crop_after);
}

/// Merges the last two axes, and keeps so many of the elements.
Expr first_columns(Expr x, std::int64_t columns) {
  Dims shape(x.shape().begin(), x.shape().end() - 1);
  shape.back() = shape.back() * x.dim(-1);
  return slice_axis(reshape(x, shape), -1, 0, columns);
}

/// For each column, its block's number among those that start at `offset` in a row.
Expr by_column(Expr rows, const QuantisedRows& layout, std::int64_t offset) {
  const auto size = static_cast<std::int64_t>(size_of(layout.scale_type));
  Expr word;
  for (std::int64_t byte = size; byte-- > 0;) {
    const Expr part = cast(slice_axis(rows, -1, offset + byte, layout.blocks(), size), DataType::uint32);
    word = word ? (word * 256) + part : part;
  }
  const Expr numbers = widened(bitcast(size == 2 ? cast(word, DataType::uint16) : word, layout.scale_type));
  Dims shape = numbers.shape();
  shape.emplace_back(std::min(layout.block, layout.columns));
  return first_columns(broadcast_to(unsqueeze(numbers, -1), shape), layout.columns);
}

Expr decompose_dequantise(const Node& node, Expr rows) {
  const auto layout = QuantisedRows::read(node.attributes);
  const Expr bytes = unsqueeze(cast(slice_axis(rows, -1, 0, layout.scales_offset()), DataType::int32), -1);
  const Expr shifts = iota(rows.graph(), 8 / layout.bits, DataType::int32) * static_cast<double>(layout.bits);
  const Expr parts = map(Scalar::bit_and, map(Scalar::shift_right, bytes, shifts), (1 << layout.bits) - 1);
  const Expr codes = cast(first_columns(parts, layout.columns), DataType::float32);
  const Expr zero = layout.has_zero_points ? by_column(rows, layout, layout.zero_points_offset())
                                           : scalar_like(codes, 1 << (layout.bits - 1));
  return (codes - zero) * by_column(rows, layout, layout.scales_offset());
}

Expr formula(const Node& node, const Exprs& inputs) {
  switch (node.op) {
    case Op::Norm:
      return decompose_norm(node, inputs);
    case Op::Softmax:
      return decompose_softmax(node, inputs[0]);
    case Op::Attention:
      return decompose_attention(node, inputs);
    default:
      PROPFAN_ASSERT(node.op == Op::ConvTranspose);
      return decompose_conv_transpose(node, inputs[0], inputs[1]);
  }
}

}  // namespace

Expr decompose(const Node& node, const Exprs& inputs) {
  if (node.op == Op::Dequantise) return cast(decompose_dequantise(node, inputs[0]), node.type().element);
  return cast(formula(node, inputs), inputs[0].element());
}

}  // namespace propfan::ir
