// Looking at the elements of a host tensor of any type.
#pragma once

#include <propfan/tensor.h>

#include <string>

namespace propfan::cli {

/// Booleans count as integers.
bool is_integer(DataType type);
bool is_floating(DataType type);

/// One element, by its position in row-major order.
std::string element_text(const Tensor& tensor, std::int64_t position);

/// "[1, 0, 7]"
std::string index_text(const Shape& shape, std::int64_t position);

/// Whether two tensors of one type hold the same bits or string there.
bool same_element(const Tensor& first, const Tensor& second, std::int64_t position);

}  // namespace propfan::cli
