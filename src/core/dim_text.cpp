// The written form of a Dim, such as "2*s0*min(512,s1)+3". Engine files store it.
#include <array>
#include <charconv>

#include "core/dim_terms.h"
#include "core/error.h"
#include "core/limits.h"

namespace propfan {
namespace {

using Kind = Dim::Kind;

struct Function {
  Kind kind;
  std::string_view name;
  std::size_t operands;  // 0 for any number
};

constexpr std::array<Function, 7> functions = {{{Kind::floor_div, "div", 2},
                                                {Kind::min, "min", 2},
                                                {Kind::max, "max", 2},
                                                {Kind::broadcast, "broadcast", 0},
                                                {Kind::equal, "equal", 2},
                                                {Kind::less, "less", 2},
                                                {Kind::select, "select", 3}}};

class Parser {
 public:
  explicit Parser(std::string_view text) : whole_(text), rest_(text) {}

  Dim whole() {
    Dim result = sum(0);
    expect(rest_.empty());
    return result;
  }

 private:
  void expect(bool condition) const {
    if (!condition) fail(ErrorCode::invalid_engine, "'{}' is not a size expression", whole_.substr(0, 80));
  }

  bool accept(std::string_view token) {
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  template <class Integer>
  Integer number() {
    Integer value = 0;
    const auto [stop, problem] = std::from_chars(std::to_address(rest_.begin()), std::to_address(rest_.end()), value);
    expect(problem == std::errc{});
    rest_.remove_prefix(static_cast<std::size_t>(stop - rest_.data()));
    return value;
  }

  Dim factor(int depth) {
    for (const Function& function : functions) {
      if (!accept(function.name)) continue;
      expect(accept("("));
      Dims operands = {sum(depth + 1)};
      while (accept(",")) operands.push_back(sum(depth + 1));
      expect(accept(")") && (function.operands == 0 || operands.size() == function.operands));
      return DimAccess::apply(function.kind, operands);
    }
    const bool is_value = accept("v");
    if (!is_value && !accept("s")) return number<std::int64_t>();
    const int symbol = number<int>();
    expect(symbol >= 0);
    return Dim::symbol(symbol, is_value);
  }

  /// A minus sign is the start of the next term's coefficient.
  Dim sum(int depth) {
    expect(depth <= limits::dim_depth);
    Dim total;
    for (bool more = true; more; more = accept("+") || rest_.starts_with('-')) {
      Dim term = factor(depth);
      while (accept("*")) term = term * factor(depth);
      total = total + term;
    }
    return total;
  }

  std::string_view whole_;
  std::string_view rest_;
};

std::string joined(const Dims& dims, std::string_view separator) {
  std::vector<std::string> parts;
  for (const Dim& dim : dims) parts.push_back(to_string(dim));
  return join(parts, separator);
}

}  // namespace

Dim Dim::parse(std::string_view text) { return Parser(text).whole(); }

std::string to_string(const Dim& dim) {
  if (dim.is_constant()) return std::to_string(dim.constant());
  if (dim.is_symbol()) return text("{}{}", dim.kind() == Kind::size ? 's' : 'v', dim.symbol_number());
  for (const Function& function : functions) {
    if (function.kind == dim.kind()) return text("{}({})", function.name, joined(dim.operands(), ","));
  }
  std::string result;
  for (Term& term : DimAccess::terms_of(dim)) {
    if (!result.empty() && term.coefficient > 0) result += '+';
    if (term.coefficient != 1 || term.factors.empty()) term.factors.insert(term.factors.begin(), term.coefficient);
    result += joined(term.factors, "*");
  }
  return result;
}

std::string to_string(const Dims& dims) { return text("[{}]", joined(dims, ", ")); }

}  // namespace propfan
