// Casts between numbers and strings, which do not depend on the locale.
#include "eval/text_numbers.h"

#include <charconv>
#include <cmath>

#include "eval/wide.h"

namespace propfan::eval {
namespace {

template <class T>
void print_as(const void* from, DataType type, std::span<std::string> to) {
  const std::vector<T> numbers = load<T>(from, type, std::ssize(to));
  for (std::size_t index = 0; index < to.size(); ++index) {
    const T number = numbers[index];
    char digits[32];
    to[index].assign(digits, std::to_chars(digits, std::end(digits), number).ptr);
    if (!std::isfinite(number)) to[index] = std::isnan(number) ? "NaN" : number > 0 ? "INF" : "-INF";
  }
}

template <class T>
bool parse_as(std::string_view digits, void* to, DataType type, bool saturate) {
  T number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size()) return false;
  convert(&number, type_of<T>, to, type, 1, saturate);
  return true;
}

}  // namespace

void print_numbers(const void* from, DataType type, std::span<std::string> to) {
  if (compute_type(type) == DataType::float32) return print_as<float>(from, type, to);
  with_wide_type(type, [&]<class T>(T) { print_as<T>(from, type, to); });
}

void parse_numbers(std::span<const std::string> from, void* to, DataType type, bool saturate) {
  for (const std::string& string : from) {
    std::string_view digits = string;
    while (digits.starts_with(' ')) digits.remove_prefix(1);
    while (digits.ends_with(' ')) digits.remove_suffix(1);
    if (digits.starts_with('+')) digits.remove_prefix(1);
    // Integers come first, because a double cannot hold all of them.
    const bool is_whole = is_integer(type) && (parse_as<std::int64_t>(digits, to, type, saturate) ||
                                               parse_as<std::uint64_t>(digits, to, type, saturate));
    if (!is_whole && !parse_as<double>(digits, to, type, saturate)) {
      fail(ErrorCode::invalid_input, "cannot cast the string '{}' to {}: expected a number", string, type);
    }
    to = element_at(to, type, 1);
  }
}

}  // namespace propfan::eval
