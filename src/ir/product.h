// A MatMul or Conv with the element-wise work around it: how a Product node is built, and how kernels read it.
//
//   inputs ─▶ prologue ─▶ core ─▶ terms ─▶ rest ─▶ result
//                                 └─ epilogue ─┘
//
// The node's graph is all that it means, so the evaluator and the GPU's generator need know nothing more. The core is a
// bare MatMul or Conv. The prologue is a Norm of its rows or the residual's, or the zero points of integer operands.
// The terms are the start of the epilogue that hand-written kernels and libraries have a fast path for, and the rest is
// anything else.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace propfan::ir {

/// Where a Product keeps the operands of its terms, so that a hand-written kernel has one signature. Those that it
/// lacks are null. A Norm's gain and shift are its last two inputs.
struct ProductInput {
  static constexpr std::size_t bias = 2;
  static constexpr std::size_t residual = 3;
  static constexpr std::size_t scale = 4;
  static constexpr std::size_t extras = 5;  // the first of those that the rest reads
  // An integer product has these, and no rest.
  static constexpr std::size_t zero = 5;
  static constexpr std::size_t weight_zeros = 6;
  static constexpr std::size_t offsets = 7;
};

/// activation(((a - zero) (weights - weight_zeros) + offsets) * scale + bias + residual * residual_scale). Any part may
/// be missing. The residual has the result's shape, `zero` has rank 0, and the others have one number for each column.
///
/// Only 8-bit operands have a scale. They are summed in int32 if they have zero points, and else in float32. The scale
/// and the bias are then float32, and the value is multiplied by `result_factor`, rounded to nearest even if `type` is
/// a byte, shifted by `result_zero` and saturated in `type`.
///
/// A model may quantise a product before its residual or activation too. With a `code_scale`, the value with its bias
/// is rounded to an int8 code, and code * code_scale + code_shift takes its place.
struct ProductTerms {
  Expr zero = {};
  Expr weight_zeros = {};
  Expr offsets = {};
  Expr scale = {};
  Expr bias = {};
  float code_scale = 0;
  float code_shift = 0;
  Expr residual = {};
  float residual_scale = 1;
  std::optional<Scalar> activation = {};
  float result_factor = 1;
  float result_zero = 0;
  DataType type = DataType::float32;

  [[nodiscard]] bool has_epilogue() const { return offsets || scale || bias || residual || activation; }
  /// The same on the inputs of a copy of their node.
  [[nodiscard]] ProductTerms on(const Exprs& inputs) const;
};

/// A Product, or with no terms the bare node. `core` is Op::MatMul or Op::Conv.
Expr make_product(Op core, Expr a, Expr weights, Attributes attributes, const ProductTerms& terms);

/// What kernels want to know of a node that `is_matmul_or_conv`.
struct Product {
  explicit Product(const Node& node);

  /// The input of the node that `norm` reads.
  [[nodiscard]] std::size_t normalised_input() const;

  const Node& core;            // in the node's graph, unless that is bare
  const Node* norm = nullptr;  // of the prologue
  ProductTerms terms;          // with the node's inputs
  Expr finished;               // the core's result with its terms
  bool has_rest = false;
};

/// The MatMul, Conv, Attention or CachedAttention that a node's kernel is built around: itself or one in its body. Null
/// if there is none.
const Node* core_of(const Node& node);

// These hold for a bare node and for a Product.
bool is_matmul(const Node& node);
bool is_conv(const Node& node);
inline bool is_matmul_or_conv(const Node& node) { return is_matmul(node) || is_conv(node); }
/// Whether its operands are int8 or float8e4m3fn, with a scale and no zero points.
bool is_8_bit_product(const Node& node);
/// Whether its operands are bytes with zero points, and its weights a Constant.
bool is_integer_product(const Node& node);

inline ProductTerms terms_of(const Node& node) { return Product(node).terms; }
/// Whether the terms may end with it.
bool is_product_activation(Expr x);

}  // namespace propfan::ir
