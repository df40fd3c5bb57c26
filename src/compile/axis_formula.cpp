// Recursive descent over sums, products and quotients.
#include "compile/axis_formula.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace propfan::compile {
namespace {

bool is_in_word(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || (letter >= '0' && letter <= '9') ||
         letter == '_';
}

/// Whatever is wrong makes the value NaN.
class Parser {
 public:
  Parser(std::string_view formula, const SizeOfName& size_of_name) : rest_(formula), size_of_name_(size_of_name) {}

  double whole() {
    const double value = sum();
    return rest_.empty() ? value : NAN;
  }

 private:
  bool take(std::string_view token) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  double sum() {
    for (double value = product();;) {
      if (take("+")) {
        value += product();
      } else if (take("-")) {
        value -= product();
      } else {
        return value;
      }
    }
  }

  double product() {
    for (double value = factor();;) {
      if (take("*")) {
        value *= factor();
      } else if (take("//")) {
        value = std::floor(value / factor());
      } else if (take("/")) {
        value /= factor();
      } else {
        return value;
      }
    }
  }

  double bracket() {
    const double value = sum();
    return take(")") ? value : NAN;
  }

  double factor() {
    if (take("-")) return -factor();
    if (take("(")) return bracket();
    if (take("floor(")) return std::floor(bracket());
    if (take("ceiling(")) return std::ceil(bracket());
    const std::string_view word(rest_.begin(), std::ranges::find_if_not(rest_, is_in_word));
    rest_.remove_prefix(word.size());
    if (word.empty()) return NAN;
    std::int64_t number = 0;
    if (std::from_chars(word.begin(), word.end(), number).ptr == word.end()) return static_cast<double>(number);
    const std::optional<std::int64_t> size = size_of_name_(word);
    return size ? static_cast<double>(*size) : NAN;
  }

  std::string_view rest_;
  const SizeOfName& size_of_name_;
};

}  // namespace

std::optional<std::int64_t> evaluate_axis_formula(std::string_view formula, const SizeOfName& size_of_name) {
  constexpr std::size_t longest = 256;  // which also limits the recursion
  constexpr double largest = 0x1p31;
  if (formula.size() > longest || std::ranges::all_of(formula, is_in_word)) return std::nullopt;
  const double value = Parser(formula, size_of_name).whole();
  return value >= 0 && value <= largest ? std::optional(static_cast<std::int64_t>(value)) : std::nullopt;
}

}  // namespace propfan::compile
