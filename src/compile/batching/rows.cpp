// Follows the rows of a batch from the axes of an instruction's operands to those of its result.
#include <algorithm>

#include "compile/batching/facts.h"

namespace propfan::compile::batching {
namespace {

using ir::Node;
using ir::Op;

/// For an axis whose elements the instruction combines, picks from or moves.
constexpr int lost = -1;

int axis_on_host(const Node& node, std::size_t operand, int axis) {
  const std::string& name = node.attributes.text("name");
  const int rank = node.inputs[operand].rank();
  const bool is_kept = name == "string_concat" || name == "string_match" ||
                       (name == "determinant" && axis < rank - 2) ||
                       (name == "count_grams" && operand == 0 && axis < rank - 1);
  return is_kept ? axis : lost;
}

int axis_of_gather(const Node& node, std::size_t operand, int axis) {
  const auto along = static_cast<int>(node.attributes.integer("axis"));
  if (operand == 1) return along + axis;
  return axis < along ? axis : axis == along ? lost : axis + node.inputs[1].rank() - 1;
}

/// The axis of the result whose element i needs only element i of this axis of an operand.
int result_axis(const Node& node, std::size_t operand, int axis) {
  const ir::Attributes& attributes = node.attributes;
  const ir::Expr x = node.inputs[operand];
  const auto kept_if = [&](bool is_kept) { return is_kept ? axis : lost; };
  switch (node.op) {
    case Op::Map:
    case Op::Broadcast:
      return axis;
    case Op::Transpose: {
      const ir::Ints& permutation = attributes.ints("permutation");
      return static_cast<int>(std::ranges::find(permutation, axis) - permutation.begin());
    }
    case Op::Slice:
      return kept_if(attributes.dims("starts")[axis] == 0 && attributes.ints("steps")[axis] == 1);
    case Op::Pad:
      return kept_if(attributes.dims("before")[axis] == 0 && attributes.dims("after")[axis] == 0);
    case Op::Concat:
    case Op::ArgReduce:
    case Op::PrefixScan:
    case Op::Softmax:
      return kept_if(axis != attributes.integer("axis"));
    case Op::Reduce:
      return kept_if(std::ranges::count(attributes.ints("axes"), axis) == 0);
    case Op::Gather:
      return axis_of_gather(node, operand, axis);
    case Op::Scatter:
      return kept_if(axis == 1);
    case Op::Sort:
    case Op::Norm:
    case Op::Dequantise:
      return kept_if(operand == 0 && axis < x.rank() - 1);
    case Op::Window:
    case Op::Conv:
    case Op::ConvTranspose:
      return kept_if(operand == 0 && axis == 0);
    case Op::MatMul:
      if (operand == 0) return kept_if(axis < x.rank() - 1);
      return operand > 1 || axis == x.rank() - 2 ? lost : axis + node.inputs[0].rank() - x.rank();
    case Op::Suppress:
      return kept_if(axis == 0);
    case Op::Attention:
      return kept_if(axis == 0 && x.dim(0) != 1);  // a mask of size 1 serves all rows
    case Op::Host:
      return axis_on_host(node, operand, axis);
    default:
      return lost;
  }
}

/// Adds what one more operand says. False if the two disagree.
bool merge(std::optional<Rows>& rows, const Rows& other) {
  if (!rows) rows = other;
  if (!rows->outer) rows->outer = other.outer;
  return rows->axis == other.axis && (!other.outer || other.outer == rows->outer);
}

std::optional<Rows> through_axes(const Node& node, const Facts& operands) {
  std::optional<Rows> rows;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].rows) continue;
    const int axis = result_axis(node, i, operands[i].rows->axis);
    if (axis == lost || !merge(rows, {axis, operands[i].rows->outer})) return std::nullopt;
  }
  // A shared operand that runs along the rows would give each of them something else.
  for (std::size_t i = 0; rows && i < operands.size(); ++i) {
    if (operands[i].rows || operands[i].count) continue;
    for (int axis = 0; axis < std::ssize(operands[i].shape); ++axis) {
      if (result_axis(node, i, axis) == rows->axis) return std::nullopt;
    }
  }
  return rows;
}

std::optional<Dim> exact_quotient(const std::optional<Dim>& a, const std::optional<Dim>& b) {
  if (!a || !b) return std::nullopt;
  const Dim quotient = floor_div(*a, *b);
  return quotient * *b == *a ? std::optional(quotient) : std::nullopt;
}

/// The elements keep their order and their number, so it is enough that as many come before the rows, or after them.
std::optional<Rows> through_reshape(const Fact& x, const Dims& shape) {
  const auto to = static_cast<int>(std::ranges::find_if_not(shape, is_fixed) - shape.begin());
  if (to == std::ssize(shape)) return std::nullopt;
  const int from = x.rows->axis;
  const std::span<const Dim> old_sizes = x.shape, new_sizes = shape;
  const Dim outer = x.rows->outer.value_or(1);
  const std::optional<Dim> share = per_row(shape[to]);
  std::optional<Dim> new_outer = exact_quotient(product(old_sizes.first(from)) * outer, product(new_sizes.first(to)));
  if (exact_quotient(share, new_outer)) return Rows{to, new_outer};

  const std::optional<Dim> inner = exact_quotient(per_row(x.shape[from]), outer);
  if (!inner) return std::nullopt;
  const Dim after = *inner * product(old_sizes.subspan(from + 1));
  new_outer = exact_quotient(share, exact_quotient(after, product(new_sizes.subspan(to + 1))));
  return new_outer ? std::optional(Rows{to, new_outer}) : std::nullopt;
}

bool indexes_rows(const Node& node, const Fact& x) {
  if (!x.rows) return false;
  return x.rows->axis == (node.op == Op::Gather ? node.attributes.integer("axis") : 0);
}

/// A Gather or a Scatter along the axis of the rows.
std::optional<Rows> through_indices(const Node& node, const Facts& operands) {
  const Fact &x = operands[0], &indices = operands[1];
  const int axis = x.rows->axis;
  if (x.rows->outer.value_or(1) != 1 || !stays_in_own_row(indices, x.shape[axis])) return std::nullopt;
  if (node.op == Op::Gather) return Rows{axis + indices.rows->axis, indices.rows->outer};
  std::optional<Rows> updates = operands[2].rows;
  return updates && merge(updates, *indices.rows) ? std::optional(Rows{}) : std::nullopt;
}

}  // namespace

std::optional<Rows> follow_rows(const Node& node, const Facts& operands, const Dims& shape) {
  if (node.op == Op::Reshape) return through_reshape(operands[0], shape);
  if (node.op == Op::Gather || node.op == Op::Scatter) {
    if (indexes_rows(node, operands[0])) return through_indices(node, operands);
    if (operands[1].elements.step != 0) return std::nullopt;
  }
  std::optional<Rows> rows = through_axes(node, operands);
  const bool cuts_rows = rows && node.op == Op::Slice && shape[rows->axis] != operands[0].shape[rows->axis];
  return cuts_rows ? std::nullopt : rows;
}

}  // namespace propfan::compile::batching
