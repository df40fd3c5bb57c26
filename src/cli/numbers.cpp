// Element access through the conversions of the public API.
#include "cli/numbers.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>

namespace propfan::cli {
namespace {

std::byte* address(const Tensor& tensor, std::int64_t position) {
  return tensor.data<std::byte>() + (static_cast<std::size_t>(position) * size_of(tensor.type()));
}

}  // namespace

bool is_floating(DataType type) { return std::string_view(to_string(type)).find("float") != std::string_view::npos; }

bool is_integer(DataType type) { return !is_floating(type) && type != DataType::string && type != DataType::undefined; }

std::string element_text(const Tensor& tensor, std::int64_t position) {
  const DataType type = tensor.type();
  if (type == DataType::string) return fmt::format("{:?}", tensor.data<std::string>()[position]);
  const Tensor element = Tensor::copy_of({address(tensor, position), type, {}});
  if (type == DataType::boolean) return *element.data<bool>() ? "true" : "false";
  if (type == DataType::uint64) return std::to_string(*element.data<std::uint64_t>());
  if (is_integer(type)) return std::to_string(*element.converted(DataType::int64).data<std::int64_t>());
  return fmt::format("{:.6g}", *element.converted(DataType::float64).data<double>());
}

std::string index_text(const Shape& shape, std::int64_t position) {
  Shape index(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) index[axis] = position % shape[axis];
  return fmt::format("{}", index);
}

bool same_element(const Tensor& first, const Tensor& second, std::int64_t position) {
  if (first.type() == DataType::string)
    return first.data<std::string>()[position] == second.data<std::string>()[position];
  return std::memcmp(address(first, position), address(second, position), size_of(first.type())) == 0;
}

}  // namespace propfan::cli
