// The kernels for weights that stay quantised.
#pragma once

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

/// For a MatMul with quantised weights that `fits_code_panels`. With `may_round`, it rounds its left operand to int8 if
/// the node's accuracy level allows that.
KernelPtr make_code_product(const Resources& resources, const ir::Node& node, bool may_round);
KernelPtr make_dequantise(const Resources& resources, const ir::Node& node);

}  // namespace propfan::cpu
