// Facts about data types, and conversion of runs of elements between them.
#pragma once

#include <cstdint>
#include <vector>

#include "propfan/tensor.h"

namespace propfan {

bool is_float(DataType type);
/// Not boolean.
bool is_integer(DataType type);
bool is_signed_integer(DataType type);
/// float16 or bfloat16.
bool is_half(DataType type);
/// The bits that carry information: 4 for int4, 1 for boolean.
int bit_width(DataType type);
/// Whether `number` is the ONNX number of a type that Propfan has.
bool is_data_type(std::int64_t number);

/// What host code computes in: float32 (for it and every narrower float), float64, uint64 (for it alone) or int64.
DataType compute_type(DataType type);

/// Converts `count` numbers as ONNX's Cast does: floats round to nearest even, floats to integers truncate, and
/// integers wrap. `saturate` is for 8-bit floats. So `convert` to and from `compute_type` loads and stores any type.
void convert(const void* from, DataType from_type, void* to, DataType to_type, std::int64_t count,
             bool saturate = true);

Tensor make_tensor(DataType type, Shape shape, const std::vector<double>& numbers);
Tensor make_integers(DataType type, Shape shape, const std::vector<std::int64_t>& numbers);
Tensor zeros(DataType type, Shape shape);
std::vector<double> to_doubles(const Tensor& tensor);
std::vector<std::int64_t> to_integers(const Tensor& tensor);

/// Copies between host and GPU for `Tensor::to`; set by the layer that loads the back ends.
using TransferFunction = Tensor (*)(const Tensor& tensor, Device device);
void set_transfer_function(TransferFunction function);

}  // namespace propfan
