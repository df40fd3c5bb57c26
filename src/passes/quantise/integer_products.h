// A product of 8-bit integers with constant weights as one node, so that folding does not widen the weights and a
// device with integer kernels finds them as they are.
#pragma once

#include "ir/product.h"

namespace propfan::passes {

/// Makes a Product with zero points of each such MatMul by a matrix and Conv. Its operands are int8 or uint8, and its
/// `zero` is of the first one's type. The weights' type holds each of the `weight_zeros`, which are an int32 Constant.
ir::GraphPtr wrap_integer_products(const ir::Graph& graph);

}  // namespace propfan::passes
