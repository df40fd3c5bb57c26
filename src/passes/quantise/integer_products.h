// A product of 8-bit integers with constant weights as one node, so that folding does not widen the weights and a
// device with integer kernels finds them as they are.
#pragma once

#include "ir/graph.h"

namespace propfan::passes {

/// The first inputs of a Fused node of the form "integer product", whose body multiplies `codes - zero` by
/// `weights - weight_zeros` in int32, by a MatMul or a Conv.
struct IntegerInput {
  static constexpr std::size_t codes = 0;         // int8 or uint8
  static constexpr std::size_t weights = 1;       // a Constant of either type, of rank 2 for a MatMul
  static constexpr std::size_t zero = 2;          // of the codes' type, and of rank 0
  static constexpr std::size_t weight_zeros = 3;  // an int32 Constant by output channel; the weights' type holds each
  static constexpr std::size_t count = 4;
};

ir::GraphPtr wrap_integer_products(const ir::Graph& graph);

bool is_integer_product(const ir::Node& node);
/// The MatMul or Conv in its body.
const ir::Node& inner_product(const ir::Node& wrapped);
/// Builds what its body computes from `inputs`, in their graph.
ir::Expr unwrap(const ir::Node& wrapped, const ir::Exprs& inputs);

}  // namespace propfan::passes
