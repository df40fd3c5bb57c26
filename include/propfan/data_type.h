// The types of tensor elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace propfan {

/// Numbered as in ONNX. In memory, a type narrower than a byte takes one byte per element (integers by value,
/// float4e2m1 in the low bits), a boolean is a byte that holds 0 or 1, and a string is a std::string.
enum class DataType : std::uint8_t {
  undefined = 0,
  float32 = 1,
  uint8 = 2,
  int8 = 3,
  uint16 = 4,
  int16 = 5,
  int32 = 6,
  int64 = 7,
  string = 8,
  boolean = 9,
  float16 = 10,
  float64 = 11,
  uint32 = 12,
  uint64 = 13,
  bfloat16 = 16,
  float8e4m3fn = 17,
  float8e4m3fnuz = 18,
  float8e5m2 = 19,
  float8e5m2fnuz = 20,
  uint4 = 21,
  int4 = 22,
  float4e2m1 = 23,
  float8e8m0 = 24,
  uint2 = 25,
  int2 = 26,
};

/// Bytes that one element takes in memory.
std::size_t size_of(DataType type);

/// The enumerator's own name, except that `boolean` is "bool".
const char* to_string(DataType type);
DataType parse_data_type(std::string_view name);

}  // namespace propfan
