// Functions that add to a graph, so that a lowering reads like its formula. Each simplifies what it can see locally:
// no-op and chained movement, broadcasts under a Map, and arithmetic on small integer tensors, which stays symbolic.
// Axes may be negative here. Operands that do not fit throw ErrorCode::invalid_model.
#pragma once

#include <optional>

#include "ir/graph.h"
#include "ir/scalar_ops.h"

namespace propfan::ir {

/// Graph::add with simplification, for a node with one result.
Expr emit(Graph& graph, Op op, Exprs inputs, Attributes attributes = {});
/// An axis from [-rank, rank) in [0, rank).
int normalise_axis(std::int64_t axis, int rank);

// Constants and values known from shapes.
Expr constant(Graph& graph, const Tensor& value);
Expr scalar(Graph& graph, DataType type, double number);
/// A tensor with these values, of shape [count] unless one is given.
Expr dims_tensor(Graph& graph, const Dims& values, DataType type = DataType::int64,
                 const std::optional<Shape>& shape = std::nullopt);
/// Of rank 0, in any numeric type.
Expr dim_scalar(Graph& graph, const Dim& value, DataType type = DataType::int64);
Expr iota(Graph& graph, const Dim& size, DataType type = DataType::int64);
/// The position along `axis`, shaped to broadcast against a tensor of that rank.
Expr iota_along(Graph& graph, const Dim& size, int axis, int rank, DataType type = DataType::int64);
Expr random(Graph& graph, const Dims& shape, bool normal, std::int64_t stream);

/// The elements of a small integer or boolean tensor, if they are known from constants and shapes.
std::optional<Dims> known_values(Expr x);
/// The same, else fresh symbols that a ReadDims node fills at run time. The shape of `x` must be static.
Dims read_dims(Expr x, bool may_be_negative = true);
/// Of a Loop's condition, which is true if it is left out.
bool is_always_true(Expr condition);
/// The number that fills `x`, if it is a one-element constant, broadcast or not.
std::optional<double> uniform_value(Expr x);
/// The operand of a Broadcast, else `x`.
Expr unbroadcast(Expr x);

// Element-wise. Operands broadcast as in NumPy, and plain numbers take the other operand's type.
Expr map(Scalar op, Exprs operands);
Expr map(Scalar op, Expr x);
Expr map(Scalar op, Expr a, Expr b);
Expr map(Scalar op, Expr a, double b);
Expr map(Scalar op, double a, Expr b);
Expr cast(Expr x, DataType type, bool saturate = true);
Expr bitcast(Expr x, DataType type);
Expr select(Expr condition, Expr a, Expr b);
Expr check_index(Expr index, const Dim& size);
/// A constant of rank 0 with the type of `like`.
Expr scalar_like(Expr like, double number);

#define PROPFAN_OPERATOR(symbol, op)                                              \
  inline Expr operator symbol(Expr a, Expr b) { return map(Scalar::op, a, b); }   \
  inline Expr operator symbol(Expr a, double b) { return map(Scalar::op, a, b); } \
  inline Expr operator symbol(double a, Expr b) { return map(Scalar::op, a, b); }
PROPFAN_OPERATOR(+, add)
PROPFAN_OPERATOR(-, sub)
PROPFAN_OPERATOR(*, mul)
PROPFAN_OPERATOR(/, div)
PROPFAN_OPERATOR(<, less)
PROPFAN_OPERATOR(<=, less_equal)
#undef PROPFAN_OPERATOR
inline Expr operator-(Expr x) { return map(Scalar::neg, x); }
inline Expr operator>(Expr a, Expr b) { return b < a; }
inline Expr operator>(Expr a, double b) { return b < a; }
inline Expr operator>=(Expr a, Expr b) { return b <= a; }
inline Expr operator>=(Expr a, double b) { return b <= a; }

// Movement.
Expr reshape(Expr x, const Dims& shape);
Expr unsqueeze(Expr x, std::int64_t axis);
Expr squeeze(Expr x, std::int64_t axis);
Expr transpose(Expr x, const Ints& permutation);
/// Moves one axis and keeps the order of the others.
Expr move_axis(Expr x, std::int64_t from, std::int64_t to);
/// The NumPy broadcast of two shapes; adds the requirement that they fit.
Dims broadcast_shapes(Graph& graph, const Dims& a, const Dims& b);
/// Adds leading axes as needed.
Expr broadcast_to(Expr x, const Dims& shape);
Expr slice(Expr x, const Dims& starts, const Dims& shape, const Ints& steps);
Expr slice_axis(Expr x, std::int64_t axis, const Dim& start, const Dim& size, std::int64_t step = 1);
Expr reverse(Expr x, std::int64_t axis);
/// Negative amounts crop. A null `fill` is 0.
Expr pad(Expr x, const Dims& before, const Dims& after, Expr fill = {});
Expr concat(const Exprs& parts, std::int64_t axis);

// Indexing and reductions; `op` is named as in ir/ops.h.
Expr gather(Expr x, Expr indices, std::int64_t axis);
Expr scatter(Expr x, Expr rows, Expr updates, std::string_view op = "assign");
Expr reduce(Expr x, const Ints& axes, std::string_view op, bool keep_axes = true);
Expr arg_reduce(Expr x, std::int64_t axis, std::string_view op, bool last = false);
Expr prefix_scan(Expr x, std::int64_t axis, std::string_view op);
/// The values and their indices.
std::pair<Expr, Expr> sort(Expr x, const Dim& count, bool descending);
Expr suppress(Expr boxes, Expr valid, Expr limit);

/// How a window or a kernel moves over the spatial axes.
struct Sliding {
  Ints strides;
  Ints dilations;
  Dims before;
  Dims after;

  static Sliding of(const Node& node);
  [[nodiscard]] Attributes attributes() const;
};

// These take channels last.
Expr window(Expr x, std::string_view op, const Ints& kernel, const Sliding& sliding);
Expr conv(Expr x, Expr weights, const Sliding& sliding, std::int64_t groups);
Expr conv_transpose(Expr x, Expr weights, const Sliding& sliding, std::int64_t groups);

/// NumPy's matmul: vectors are promoted and batch axes broadcast.
Expr matmul(Expr a, Expr b);
Expr norm(Expr x, Expr scale, Expr bias, double epsilon, bool centre = true);
Expr softmax(Expr x, std::int64_t axis, bool log = false);
/// The mask, if any, broadcasts against [B, H, Sq, Sk].
Expr attention(Expr q, Expr k, Expr v, Expr mask, double scale, bool causal, bool zero_empty_rows);

}  // namespace propfan::ir
