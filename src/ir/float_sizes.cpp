// Follows small tensors back to sizes, with a fraction for each element.
#include "ir/float_sizes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "core/types.h"
#include "ir/build.h"
#include "ir/simplify.h"

namespace propfan::ir {
namespace {

constexpr int most_depth = 40;
constexpr int most_roundings = 3;
constexpr std::int64_t largest_denominator = 1024;  // of a constant

struct Fraction {
  Dim numerator;
  Dim denominator = 1;  // positive wherever it is exact
  Dim is_exact = 1;
  int roundings = 0;  // since it was last a whole number or a constant

  /// The same, on the condition that it is a whole number.
  [[nodiscard]] Fraction whole() const {
    return {floor_div(numerator, denominator), 1, is_exact * less(floor_mod(numerator, denominator), 1)};
  }

  [[nodiscard]] Fraction bounded() const {
    const Dim fits = less(max(numerator, -numerator), exact_in_float32) * less(denominator, exact_in_float32);
    const Fraction result{numerator, denominator, is_exact * fits * less(0, denominator), roundings};
    return denominator == 1 || roundings >= most_roundings ? result.whole() : result;
  }
};

using Fractions = std::vector<std::optional<Fraction>>;

std::optional<Fraction> of_number(double number) {
  for (std::int64_t denominator = 1; denominator <= largest_denominator; denominator *= 2) {
    const double numerator = number * static_cast<double>(denominator);
    if (std::abs(numerator) < exact_in_float32 && numerator == std::floor(numerator)) {
      return Fraction{static_cast<std::int64_t>(numerator), denominator};
    }
  }
  return std::nullopt;
}

Fraction of_arithmetic(Scalar op, Fraction a, Fraction b) {
  // A constant is the number that it says, where a quotient has been rounded.
  const auto is_given = [](const Fraction& x) { return x.numerator.is_constant() && x.roundings == 0; };
  const bool is_sum = op == Scalar::add || op == Scalar::sub;
  if (op == Scalar::sub) b.numerator = -b.numerator;
  if (is_sum) {
    if (a.denominator != 1) b = b.whole();
  } else {
    if (op == Scalar::mul && is_given(a)) std::swap(a, b);
    a = a.whole();
    if (!is_given(b)) b = b.whole();
    if (op == Scalar::div) std::swap(b.numerator, b.denominator);
  }
  return {is_sum ? a.numerator * b.denominator + b.numerator * a.denominator : a.numerator * b.numerator,
          a.denominator * b.denominator, a.is_exact * b.is_exact, a.roundings + b.roundings + 1};
}

/// Only a whole power of constants, such as the side of a square of patches.
std::optional<Fraction> of_power(const Fraction& base, const Fraction& exponent) {
  const auto number = [](const Fraction& x) {
    if (!is_static(Dims{x.numerator, x.denominator}) || x.is_exact != 1) return std::nan("");
    const bool is_binary = std::has_single_bit(static_cast<std::uint64_t>(x.denominator.constant()));
    return is_binary ? static_cast<double>(x.numerator.constant()) / static_cast<double>(x.denominator.constant())
                     : std::nan("");
  };
  const double power = std::pow(number(base), number(exponent));
  const bool is_whole = !std::isnan(number(base) + number(exponent)) && power == std::floor(power);
  return is_whole ? of_number(power) : std::nullopt;
}

std::optional<Fraction> of_map(const Node& node, const std::vector<Fraction>& operands) {
  const Fraction& x = operands[0];
  const Scalar op = node.scalar;
  const bool is_real = is_float(node.type().element);
  if (op == Scalar::floor) return Fraction{floor_div(x.numerator, x.denominator), 1, x.is_exact};
  if (op == Scalar::ceil) return Fraction{-floor_div(-x.numerator, x.denominator), 1, x.is_exact};
  if (op == Scalar::cast && is_real) {
    return Fraction{x.numerator, x.denominator, x.is_exact, x.roundings + 1}.bounded();
  }
  if (op == Scalar::cast && x.denominator != 1 && is_integer(node.type().element)) {
    return Fraction{floor_div(x.numerator, x.denominator), 1, x.is_exact * less(-1, x.numerator)};
  }
  if (is_real && (op == Scalar::add || op == Scalar::sub || op == Scalar::mul || op == Scalar::div)) {
    return of_arithmetic(op, x, operands[1]).bounded();
  }
  if (is_real && (op == Scalar::sqrt || op == Scalar::pow)) {
    return of_power(x, op == Scalar::pow ? operands[1] : Fraction{1, 2});
  }
  if (is_real && (op == Scalar::mod || op == Scalar::fmod)) return std::nullopt;
  Dims values;
  Dim is_exact = 1;
  for (const Fraction& operand : operands) {
    const Fraction whole = operand.whole();
    values.push_back(whole.numerator);
    is_exact = is_exact * whole.is_exact;
  }
  const std::optional<Dim> value = apply_to_dims(op, node.type().element, values);
  return value ? std::optional(Fraction{*value, 1, is_exact}) : std::nullopt;
}

class Tracer {
 public:
  /// Empty unless `x` is small, and of a type that is followed.
  const Fractions& of(Expr x, int depth = 0) {
    const auto [entry, is_new] = found_.try_emplace({x->id, x.index});
    if (is_new && can_follow(x.type()) && depth < most_depth) entry->second = trace(x, depth);
    return entry->second;
  }

 private:
  static bool can_follow(const Type& type) {
    const DataType element = type.element;
    const bool is_exact = element == DataType::float32 || element == DataType::float64 || element == DataType::int64 ||
                          element == DataType::int32 || element == DataType::boolean;
    return is_exact && has_few_elements(type);
  }

  Fractions trace(Expr x, int depth) {
    Fractions result(product(x.shape()).constant());
    if (const std::optional<Dims> known = known_values(x)) {
      std::ranges::transform(*known, result.begin(), [](const Dim& value) { return Fraction{value}; });
    } else if (x.is(Op::Constant)) {
      std::ranges::transform(to_doubles(x->attributes.tensor("value")), result.begin(), of_number);
    } else if (x.is(Op::Map)) {
      for (std::size_t i = 0; i < result.size(); ++i) result[i] = element_of_map(*x.node, i, depth);
    } else if (is_movement(x->op) || x.is(Op::Gather)) {
      move(*x.node, depth, result);
    }
    return result;
  }

  std::optional<Fraction> element_of_map(const Node& node, std::size_t place, int depth) {
    std::vector<Fraction> operands;
    for (const Expr input : node.inputs) {
      const Fractions& elements = of(input, depth + 1);
      if (elements.empty() || !elements[place]) return std::nullopt;
      operands.push_back(*elements[place]);
    }
    return of_map(node, operands);
  }

  /// Moves the numbers of the operands' elements, which shows where each goes.
  void move(const Node& node, int depth, Fractions& result) {
    Fractions sources;
    std::vector<Dims> numbers;
    for (const Expr input : node.inputs) {
      if (!input || !can_follow(input.type())) return;
      if (node.op == Op::Gather && !numbers.empty()) {
        const std::optional<Dims> indices = known_values(input);
        if (!indices) return;
        numbers.push_back(*indices);
        continue;
      }
      Fractions elements = of(input, depth + 1);
      elements.resize(product(input.shape()).constant());
      numbers.emplace_back();
      for (const std::optional<Fraction>& element : elements) {
        numbers.back().emplace_back(std::ssize(sources));
        sources.push_back(element);
      }
    }
    if (const std::optional<Dims> moved = move_values(node, std::move(numbers))) {
      std::ranges::transform(*moved, result.begin(), [&](const Dim& number) { return sources[number.constant()]; });
    }
  }

  std::map<std::pair<int, int>, Fractions> found_;  // by node and result
};

}  // namespace

std::vector<std::optional<Formula>> trace_formulas(Expr x) {
  Tracer tracer;
  std::vector<std::optional<Formula>> formulas;
  for (const std::optional<Fraction>& element : tracer.of(x)) {
    formulas.push_back(element ? std::optional(Formula{element->numerator, element->is_exact}) : std::nullopt);
  }
  return formulas;
}

}  // namespace propfan::ir
