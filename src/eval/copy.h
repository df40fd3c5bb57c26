// Copies of elements of any type, strings included, between strided blocks of host memory.
#pragma once

#include "propfan/tensor.h"

namespace propfan::eval {

/// Of a dense row-major tensor, in elements.
Shape strides_of(const Shape& shape);

void copy_elements(DataType type, const void* from, void* to, std::int64_t count);

/// Strides are in elements. Those of the source may be zero or negative.
void copy_strided(DataType type, const Shape& shape, const void* from, const Shape& from_strides, void* to,
                  const Shape& to_strides);

/// Axis i of the dense result is axis permutation[i] of the dense source, which has `shape`.
void copy_transposed(DataType type, const Shape& shape, const Shape& permutation, const void* from, void* to);

}  // namespace propfan::eval
