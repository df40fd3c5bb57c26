// The table of data types.
#include "core/types.h"

#include <array>
#include <cstring>

#include "core/error.h"

namespace propfan {
namespace {

enum class Family : std::uint8_t { other, floating, signed_integer, unsigned_integer };

struct TypeFacts {
  const char* name = nullptr;
  int bits = 0;
  Family family = Family::other;
};

// By ONNX number; the gaps are the complex types.
constexpr std::array<TypeFacts, 27> table = {{
    {"undefined", 0, Family::other},
    {"float32", 32, Family::floating},
    {"uint8", 8, Family::unsigned_integer},
    {"int8", 8, Family::signed_integer},
    {"uint16", 16, Family::unsigned_integer},
    {"int16", 16, Family::signed_integer},
    {"int32", 32, Family::signed_integer},
    {"int64", 64, Family::signed_integer},
    {"string", 8 * sizeof(std::string), Family::other},
    {"bool", 1, Family::other},
    {"float16", 16, Family::floating},
    {"float64", 64, Family::floating},
    {"uint32", 32, Family::unsigned_integer},
    {"uint64", 64, Family::unsigned_integer},
    {},
    {},
    {"bfloat16", 16, Family::floating},
    {"float8e4m3fn", 8, Family::floating},
    {"float8e4m3fnuz", 8, Family::floating},
    {"float8e5m2", 8, Family::floating},
    {"float8e5m2fnuz", 8, Family::floating},
    {"uint4", 4, Family::unsigned_integer},
    {"int4", 4, Family::signed_integer},
    {"float4e2m1", 4, Family::floating},
    {"float8e8m0", 8, Family::floating},
    {"uint2", 2, Family::unsigned_integer},
    {"int2", 2, Family::signed_integer},
}};

const TypeFacts& facts(DataType type) {
  const auto number = static_cast<std::size_t>(type);
  return number < table.size() && table[number].name != nullptr ? table[number] : table[0];
}

template <class T>
std::vector<T> elements_as(const Tensor& tensor, DataType type) {
  std::vector<T> result(static_cast<std::size_t>(tensor.size()));
  convert(tensor.data(), tensor.type(), result.data(), type, tensor.size());
  return result;
}

template <class T>
Tensor filled_from(DataType type, Shape shape, const std::vector<T>& numbers, DataType numbers_type) {
  Tensor result(type, std::move(shape));
  PROPFAN_ASSERT(result.size() == std::ssize(numbers));
  convert(numbers.data(), numbers_type, result.data(), type, result.size());
  return result;
}

}  // namespace

std::size_t size_of(DataType type) { return static_cast<std::size_t>(facts(type).bits + 7) / 8; }
const char* to_string(DataType type) { return facts(type).name; }

DataType parse_data_type(std::string_view name) {
  std::vector<std::string> names;
  for (std::size_t number = 1; number < table.size(); ++number) {
    if (table[number].name == nullptr) continue;
    if (name == table[number].name) return static_cast<DataType>(number);
    names.emplace_back(table[number].name);
  }
  fail(ErrorCode::invalid_argument, "'{}' is not a data type; the types are {}", name, join(names));
}

bool is_float(DataType type) { return facts(type).family == Family::floating; }
bool is_integer(DataType type) { return is_signed_integer(type) || facts(type).family == Family::unsigned_integer; }
bool is_signed_integer(DataType type) { return facts(type).family == Family::signed_integer; }
bool is_half(DataType type) { return type == DataType::float16 || type == DataType::bfloat16; }
int bit_width(DataType type) { return facts(type).bits; }

bool is_data_type(std::int64_t number) {
  return number > 0 && number < std::ssize(table) && table[static_cast<std::size_t>(number)].name != nullptr;
}

DataType compute_type(DataType type) {
  if (type == DataType::float64 || type == DataType::uint64) return type;
  return is_float(type) ? DataType::float32 : DataType::int64;
}

Tensor make_tensor(DataType type, Shape shape, const std::vector<double>& numbers) {
  return filled_from(type, std::move(shape), numbers, DataType::float64);
}

Tensor make_integers(DataType type, Shape shape, const std::vector<std::int64_t>& numbers) {
  return filled_from(type, std::move(shape), numbers, DataType::int64);
}

Tensor zeros(DataType type, Shape shape) {
  Tensor result(type, std::move(shape));
  if (type != DataType::string) std::memset(result.data(), 0, result.bytes());
  return result;
}

std::vector<double> to_doubles(const Tensor& tensor) { return elements_as<double>(tensor, DataType::float64); }
std::vector<std::int64_t> to_integers(const Tensor& tensor) {
  return elements_as<std::int64_t>(tensor, DataType::int64);
}

}  // namespace propfan
