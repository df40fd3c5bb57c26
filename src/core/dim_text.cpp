// The written form of a Dim, such as "2*s0*min(512,s1)+3". Engine files store it.
#include "core/dim_text.h"

#include <array>
#include <charconv>

#include "core/dim_walk.h"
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
  Parser(std::string_view text, const Dims& definitions, Dims& symbols)
      : whole_(text), rest_(text), definitions_(definitions), symbols_(symbols) {}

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
    if (accept("d")) {
      const auto index = number<std::size_t>();
      expect(index < definitions_.size());
      return definitions_[index];
    }
    const bool is_value = accept("v");
    if (!is_value && !accept("s")) return number<std::int64_t>();
    const int symbol = number<int>();
    expect(symbol >= 0);
    return symbols_.emplace_back(Dim::symbol(symbol, is_value));
  }

  /// A minus sign is the start of the next term's coefficient.
  Dim sum(int depth) {
    expect(depth <= limits::dim_depth);
    std::vector<Term> terms;
    for (bool more = true; more; more = accept("+") || rest_.starts_with('-')) {
      Dim term = factor(depth);
      while (accept("*")) term = term * factor(depth);
      std::ranges::move(DimAccess::terms_of(term), std::back_inserter(terms));
    }
    return DimAccess::from_terms(std::move(terms));
  }

  std::string_view whole_;
  std::string_view rest_;
  const Dims& definitions_;
  Dims& symbols_;
};

constexpr auto is_short = DimAccess::is_short;

/// The top of a formula. `name` gives the text for the parts that are not written out.
std::string spell(const Dim& dim, const std::function<std::string(const Dim&)>& name) {
  if (dim.is_constant()) return std::to_string(dim.constant());
  if (dim.is_symbol()) return text("{}{}", dim.kind() == Kind::size ? 's' : 'v', dim.symbol_number());
  for (const Function& function : functions) {
    if (function.kind != dim.kind()) continue;
    std::vector<std::string> operands;
    for (const Dim& operand : dim.operands())
      operands.push_back(is_short(operand) ? spell(operand, name) : name(operand));
    return text("{}({})", function.name, join(operands, ","));
  }
  std::string result;
  for (const Term& term : DimAccess::inside(dim).sum) {
    if (!result.empty() && term.coefficient > 0) result += '+';
    std::vector<std::string> factors;
    if (term.coefficient != 1 || term.factors.empty()) factors.push_back(std::to_string(term.coefficient));
    for (const Dim& factor : term.factors) {
      factors.push_back(is_short(factor) && factor.kind() != Kind::polynomial ? spell(factor, name) : name(factor));
    }
    result += join(factors, "*");
  }
  return result;
}

std::string nickname(const Dim& dim) { return text("size_{:06x}", dim.hash() & 0xffffffU); }

}  // namespace

std::string DimWriter::name(const Dim& dim) {
  auto found = numbers_.find(dim);
  if (found == numbers_.end()) found = define(dim);
  return style_ == Style::numbers ? text("d{}", found->second) : nickname(dim);
}

DimWriter::Numbers::iterator DimWriter::define(const Dim& dim) {
  const std::string written = spell(dim, [&](const Dim& part) { return name(part); });
  definitions_.push_back(style_ == Style::numbers ? written : text("{} = {}", nickname(dim), written));
  return numbers_.emplace(dim, definitions_.size() - 1).first;
}

std::string DimWriter::write(const Dim& dim) {
  if (is_short(dim)) return spell(dim, {});
  // From the bottom, so that `name` never has far to go.
  walk(
      dim, [&](const Dim& part) { return is_short(part) || numbers_.contains(part); },
      [&](const Dim& part) { define(part); });
  return name(dim);
}

Dim DimReader::read(std::string_view text) { return Parser(text, definitions_, symbols_).whole(); }

void DimReader::define(std::string_view text) { definitions_.push_back(read(text)); }

Dim Dim::parse(std::string_view text) {
  DimReader reader;
  for (std::size_t end = text.find(';'); end != std::string_view::npos; end = text.find(';')) {
    reader.define(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  return reader.read(text);
}

std::string to_string(const Dim& dim) {
  DimWriter writer;
  const std::string whole = writer.write(dim);
  return writer.definitions().empty() ? whole : join(writer.definitions(), ";");
}

std::string brief(const Dim& dim) { return is_short(dim) ? spell(dim, {}) : nickname(dim); }

std::string to_string(const Dims& dims) {
  std::vector<std::string> sizes;
  sizes.reserve(dims.size());
  for (const Dim& dim : dims) sizes.push_back(brief(dim));
  return text("[{}]", join(sizes));
}

}  // namespace propfan
