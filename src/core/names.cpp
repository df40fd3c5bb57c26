// The written forms of shapes, devices and precisions.
#include <array>
#include <charconv>

#include "core/error.h"
#include "core/guard.h"
#include "propfan/options.h"

namespace propfan {
namespace {

constexpr std::array<const char*, 7> precision_names = {"model", "fp32", "tf32", "fp16", "bf16", "int8", "fp8"};
constexpr std::array<const char*, 5> device_names = {"auto", "cpu", "cuda", "reference", "none"};

std::string_view trimmed(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t");
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(" \t") - first + 1);
}

template <class Integer>
bool parse_count(std::string_view digits, Integer& count) {
  const char* end = std::to_address(digits.end());
  const auto [stop, problem] = std::from_chars(std::to_address(digits.begin()), end, count);
  return problem == std::errc{} && stop == end && count >= 0;
}

}  // namespace

std::string to_string(const Shape& shape) try {
  if (shape.empty()) return "scalar";
  std::string result;
  for (const std::int64_t size : shape) result += text("{}{}", result.empty() ? "" : "x", size);
  return result;
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

Shape parse_shape(std::string_view text) try {
  if (trimmed(text) == "scalar") return {};
  Shape shape;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find_first_of("xX", start), text.size());
    if (!parse_count(trimmed(text.substr(start, end - start)), shape.emplace_back())) {
      fail(ErrorCode::invalid_argument, "'{}' is not a shape; write sizes like 8x3x224x224", text);
    }
    start = end + 1;
  }
  return shape;
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

Device Device::parse(std::string_view text) try {
  for (std::size_t i = 0; i < device_names.size(); ++i) {
    if (text == device_names[i]) return {static_cast<Kind>(i), 0};
  }
  constexpr std::string_view prefix = "cuda:";
  int index = 0;
  if (text.starts_with(prefix) && parse_count(text.substr(prefix.size()), index)) return cuda(index);
  fail(ErrorCode::invalid_argument, "'{}' is not a device; the devices are auto, cpu, cuda, cuda:N, reference and none",
       text);
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

std::string to_string(Device device) try {
  if (device.kind == Device::Kind::cuda) return text("cuda:{}", device.index);
  return device_names.at(static_cast<std::size_t>(device.kind));
} catch (const std::bad_alloc& error) {
  api::rethrow_as_error(error);
}

const char* to_string(Precision precision) { return precision_names.at(static_cast<std::size_t>(precision)); }

Precision parse_precision(std::string_view name) {
  for (std::size_t i = 0; i < precision_names.size(); ++i) {
    if (name == precision_names[i]) return static_cast<Precision>(i);
  }
  fail(ErrorCode::invalid_argument, "'{}' is not a precision; the precisions are {}", name,
       join({precision_names.begin(), precision_names.end()}));
}

}  // namespace propfan
