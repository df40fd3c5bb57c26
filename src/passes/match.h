// Questions that several rewrites ask about a value.
#pragma once

#include "ir/build.h"
#include "ir/rewrite.h"

namespace propfan::passes {

/// Whether every element is known to be exactly `number`.
bool is_number(ir::Expr x, double number);

/// For a Map `op` of two operands, one of which is `number`: the other. Else null.
ir::Expr operand_beside(ir::Expr x, ir::Scalar op, double number);

/// The operand of a node with two that is not `operand`; null if both are.
ir::Expr other_operand(const ir::Node& node, ir::Expr operand);

/// What `x` is a Reshape of, through any number of them; else `x`.
ir::Expr without_reshapes(ir::Expr x);

/// What `x` is a View of; else `x`.
inline ir::Expr without_view(ir::Expr x) { return x.is(ir::Op::View) ? x->input(0) : x; }

/// The result of the node that reads `x`, if there is one such node, with one result, and `x` is no graph output.
ir::Expr only_reader(const ir::Uses& uses, ir::Expr x);

/// If `x` repeats `channels` numbers over and over in memory order: a value that holds them once. Else null.
ir::Expr repeated_vector(ir::Expr x, const Dim& channels);

/// The content of a Constant, else null.
const Tensor* tensor_of(ir::Expr x);

/// Whether it is a cast from one floating-point type of at least 16 bits to another.
bool is_float_cast(ir::Expr x);

/// Whether it is a cast from float16 or bfloat16 to float32.
bool widens_half(ir::Expr x);

/// float16, bfloat16, float32 or float64.
bool is_arithmetic_float(DataType type);

/// The largest magnitude among the finite elements of a tensor of numbers.
double largest_finite(const Tensor& tensor);

/// The one result of `old`, built on other inputs.
ir::Expr rebuild(const ir::Node& old, ir::Exprs inputs);

/// Copies a node onto operands of the types that it had.
ir::Exprs copy_with_old_types(ir::Rewriter& rewriter, const ir::Node& old);

/// For `Rewrite::output`: gives an output the type that it had.
ir::Expr restore_output(const ir::Port& old, ir::Expr value);

/// Adds the old value's sources to those that the nodes built next stand for.
void absorb_sources(ir::Graph& graph, ir::Expr old);

/// A value of the given type and shape whose elements all are `number`.
ir::Expr filled(ir::Graph& graph, DataType type, const Dims& shape, double number);

}  // namespace propfan::passes
