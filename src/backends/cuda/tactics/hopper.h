// The host's side of kernels/hopper.cuh.
#pragma once

#include "backends/cuda/driver/kernel_launch.h"

namespace propfan::cuda {

/// The source of `multiply(sums, a, b, accumulate)`: a warpgroup's product of 64 rows and `columns`, 32 bytes deep,
/// both in shared memory with the depth along their rows.
std::string multiply_source(DataType type, std::int64_t columns);
/// The source of `multiply_held(sums, a, b)`: the same with `a` in registers, and the columns along the rows of `b`.
std::string multiply_held_source(DataType type, std::int64_t columns);

/// TMA rounds float32 to TF32, and leaves the rest as they are.
CUtensorMapDataType copied_type(DataType type);
/// Of a box that has so many bytes of each row: 32, 64 or 128.
std::int64_t box_row_bytes(std::int64_t bytes);
CUtensorMapSwizzle swizzle_of(std::int64_t row_bytes);
/// Describes a kernel's input to TMA, for swizzled boxes of `rows` by `row_bytes`. Axes are innermost first,
/// and `strides` has all but the first, in elements.
MapEncoder tile_encoder(std::size_t input, DataType type, const Shape& sizes, const Shape& strides, std::int64_t rows,
                        std::int64_t row_bytes);

}  // namespace propfan::cuda
