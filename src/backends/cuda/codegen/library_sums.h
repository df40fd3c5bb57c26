// Where a library leaves a product for the kernel that finishes it, and in which type.
#pragma once

#include "backends/cuda/tactic.h"

namespace propfan::cuda {

/// For 8-bit operands these are the bare sums, before their scales. cuDNN gives a Conv's as floats.
inline DataType library_sums_type(const ir::Node& product) {
  if (!is_8_bit_product(product)) return ir::Product(product).finished.element();
  const bool is_integer = is_matmul(product) && product.inputs[0].element() == DataType::int8;
  return is_integer ? DataType::int32 : DataType::float32;
}

/// Whether they lie at the start of the workspace, and not in the output.
inline bool has_sums_in_workspace(const Site& site) { return site.region != nullptr || is_8_bit_product(site.node); }

}  // namespace propfan::cuda
