// NumPy's .npy format.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "propfan/tensor.h"

namespace propfan::formats {

bool is_npy(std::span<const std::byte> bytes);

/// NumPy stores the types that it lacks (bfloat16, 8-bit floats, 4-bit integers) as untyped bytes; those are read as
/// `expected`. Throws ErrorCode::invalid_input.
Tensor parse_npy(std::span<const std::byte> bytes, DataType expected);

std::string serialize_npy(const Tensor& tensor);

/// Files may set any of the spare bits of booleans and of types narrower than a byte; tensors may not.
void normalise_narrow_elements(const Tensor& tensor);

}  // namespace propfan::formats
