// Dims as polynomials: canonical form, bounds, evaluation and the ring operations.
#include "core/dim.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/dim_terms.h"
#include "core/error.h"
#include "core/hash.h"
#include "core/limits.h"

namespace propfan {
namespace {

using Kind = Dim::Kind;
using std::int64_t;

constexpr int64_t unbounded_below = std::numeric_limits<int64_t>::min();
constexpr int64_t unbounded_above = std::numeric_limits<int64_t>::max();

/// Bounds assume that arithmetic on sizes does not overflow.
struct Interval {
  int64_t lower;
  int64_t upper;
};

bool is_unbounded(int64_t bound) { return bound == unbounded_below || bound == unbounded_above; }

int64_t bound_product(int64_t a, int64_t b) {
  int64_t result = 0;
  if (a == 0 || b == 0) return 0;
  if (!is_unbounded(a) && !is_unbounded(b) && !__builtin_mul_overflow(a, b, &result)) return result;
  return (a < 0) == (b < 0) ? unbounded_above : unbounded_below;
}

int64_t bound_sum(int64_t a, int64_t b, int64_t unbounded) {
  int64_t result = 0;
  return a == unbounded || b == unbounded || __builtin_add_overflow(a, b, &result) ? unbounded : result;
}

Interval bounds_of_sum(const std::vector<Term>& sum) {
  Interval total{0, 0};
  for (const Term& term : sum) {
    Interval part{term.coefficient, term.coefficient};
    for (const Dim& factor : term.factors) {
      const std::array corners = {bound_product(part.lower, factor.lower()), bound_product(part.lower, factor.upper()),
                                  bound_product(part.upper, factor.lower()), bound_product(part.upper, factor.upper())};
      part = {std::ranges::min(corners), std::ranges::max(corners)};
    }
    total = {bound_sum(total.lower, part.lower, unbounded_below), bound_sum(total.upper, part.upper, unbounded_above)};
  }
  return total;
}

Interval bounds_of_quotient(const Dim& a, const Dim& b) {
  if (b.is_constant() && b.constant() > 0) {
    const auto divide = [&](int64_t bound) {
      return is_unbounded(bound) ? bound : floor_quotient(bound, b.constant());
    };
    return {divide(a.lower()), divide(a.upper())};
  }
  if (a.lower() >= 0 && b.lower() >= 0) return {0, a.upper()};
  return {unbounded_below, unbounded_above};
}

Interval hull(std::span<const Dim> dims) {
  Interval result{unbounded_above, unbounded_below};
  for (const Dim& dim : dims) result = {std::min(result.lower, dim.lower()), std::max(result.upper, dim.upper())};
  return result;
}

Interval bounds_of(const Dim::Terms& terms) {
  const Dims& operands = terms.operands;
  switch (terms.kind) {
    case Kind::polynomial:
      return bounds_of_sum(terms.sum);
    case Kind::size:
      return {0, terms.upper};
    case Kind::floor_div:
      return bounds_of_quotient(operands[0], operands[1]);
    case Kind::min:
      return {hull(operands).lower, std::min(operands[0].upper(), operands[1].upper())};
    case Kind::max:
      return {std::max(operands[0].lower(), operands[1].lower()), hull(operands).upper};
    case Kind::broadcast:
      return hull(operands);
    case Kind::equal:
    case Kind::less:
      return {0, 1};
    case Kind::select:
      return hull(std::span(operands).subspan(1));
    default:
      return {unbounded_below, unbounded_above};
  }
}

template <class T>
int order(T a, T b) {
  return a < b ? -1 : static_cast<int>(b < a);
}

int compare_lists(const Dims& a, const Dims& b) {
  if (a.size() != b.size()) return order(b.size(), a.size());
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (const int result = DimAccess::compare(a[i], b[i])) return result;
  }
  return 0;
}

bool is_before(const Dim& a, const Dim& b) { return DimAccess::compare(a, b) < 0; }

void check_parts(std::size_t parts) {
  if (parts <= limits::dim_parts) return;
  fail(ErrorCode::unsupported, "the formula for a size has over {} parts; give the inputs static shapes",
       limits::dim_parts);
}

void measure(Dim::Terms& terms) {
  const auto add = [&](const Dims& dims, int levels) {
    for (const Dim& dim : dims) {
      terms.parts += DimAccess::parts(dim);
      terms.depth = std::max(terms.depth, DimAccess::depth(dim) + levels);
    }
  };
  add(terms.operands, 1);
  for (const Term& term : terms.sum) add(term.factors, 0);
  check_parts(terms.parts);
  if (terms.depth <= limits::dim_depth) return;
  fail(ErrorCode::unsupported, "the formula for a size nests over {} deep; give the inputs static shapes",
       limits::dim_depth);
}

}  // namespace

int DimAccess::compare(const Dim& a, const Dim& b) {
  if (a.kind() != b.kind()) return order(a.kind(), b.kind());
  if (a.is_constant()) return order(a.constant_, b.constant_);
  if (a.terms_ == b.terms_) return 0;
  const Dim::Terms& x = *a.terms_;
  const Dim::Terms& y = *b.terms_;
  if (x.symbol != y.symbol) return order(x.symbol, y.symbol);
  if (x.hash != y.hash) return order(x.hash, y.hash);
  if (x.sum.size() != y.sum.size()) return order(x.sum.size(), y.sum.size());
  for (std::size_t i = 0; i < x.sum.size(); ++i) {
    if (const int result = order(x.sum[i].coefficient, y.sum[i].coefficient)) return result;
    if (const int result = compare_lists(x.sum[i].factors, y.sum[i].factors)) return result;
  }
  return compare_lists(x.operands, y.operands);
}

Dim DimAccess::make(Dim::Terms terms) {
  const Interval bounds = bounds_of(terms);
  if (bounds.lower == bounds.upper && !is_unbounded(bounds.lower)) return bounds.lower;
  measure(terms);
  terms.lower = bounds.lower;
  terms.upper = bounds.upper;
  terms.hash = hash_combine(static_cast<std::uint64_t>(terms.kind) << 40U, static_cast<std::uint32_t>(terms.symbol));
  for (const Dim& operand : terms.operands) terms.hash = hash_combine(terms.hash, operand.hash());
  for (const Term& term : terms.sum) {
    terms.hash = hash_combine(terms.hash, static_cast<std::uint64_t>(term.coefficient));
    for (const Dim& factor : term.factors) terms.hash = hash_combine(terms.hash, factor.hash());
  }
  Dim result;
  result.terms_ = std::make_shared<const Dim::Terms>(std::move(terms));
  return result;
}

Dim DimAccess::atom(Kind kind, Dims operands) {
  Dim::Terms terms;
  terms.kind = kind;
  terms.operands = std::move(operands);
  return make(std::move(terms));
}

std::vector<Term> DimAccess::terms_of(const Dim& dim) {
  if (dim.kind() == Kind::polynomial) return dim.terms_->sum;
  if (!dim.is_constant()) return {Term{1, {dim}}};
  if (dim.constant_ == 0) return {};
  return {Term{dim.constant_, {}}};
}

Dim DimAccess::from_terms(std::vector<Term> terms) {
  std::ranges::sort(terms, [](const Term& a, const Term& b) { return compare_lists(a.factors, b.factors) < 0; });
  Dim::Terms result;
  for (Term& term : terms) {
    if (!result.sum.empty() && result.sum.back().factors == term.factors) {
      result.sum.back().coefficient = wrapping_add(result.sum.back().coefficient, term.coefficient);
    } else {
      result.sum.push_back(std::move(term));
    }
  }
  std::erase_if(result.sum, [](const Term& term) { return term.coefficient == 0; });
  if (result.sum.empty()) return 0;
  if (const Term& first = result.sum[0]; result.sum.size() == 1) {
    if (first.factors.empty()) return first.coefficient;
    if (first.coefficient == 1 && first.factors.size() == 1) return first.factors[0];
  }
  return make(std::move(result));
}

Dim DimAccess::bounded_symbol(int number, int64_t upper) {
  Dim::Terms terms;
  terms.kind = Kind::size;
  terms.symbol = number;
  terms.upper = upper;
  return make(std::move(terms));
}

Dim Dim::symbol(int number, bool may_be_negative) {
  // No tensor is this long, so "up to the end", written as a huge number, simplifies.
  if (!may_be_negative) return DimAccess::bounded_symbol(number, limits::axis_size);
  Terms terms;
  terms.kind = Kind::value;
  terms.symbol = number;
  return DimAccess::make(std::move(terms));
}

Kind Dim::kind() const { return terms_ ? terms_->kind : Kind::constant; }

int64_t Dim::constant() const {
  PROPFAN_ASSERT(is_constant());
  return constant_;
}

int Dim::symbol_number() const {
  PROPFAN_ASSERT(is_symbol());
  return terms_->symbol;
}

const Dims& Dim::operands() const {
  PROPFAN_ASSERT(!is_constant());
  return terms_->operands;
}

int64_t Dim::lower() const { return terms_ ? terms_->lower : constant_; }
int64_t Dim::upper() const { return terms_ ? terms_->upper : constant_; }
std::uint64_t Dim::hash() const { return terms_ ? terms_->hash : static_cast<std::uint64_t>(constant_); }

int64_t Dim::known_divisor() const {
  int64_t divisor = 0;
  for (const Term& term : DimAccess::terms_of(*this)) {
    divisor = std::gcd(divisor, term.coefficient == unbounded_below ? 1 : term.coefficient);
  }
  return divisor;
}

int64_t Dim::evaluate_terms(SymbolValues values) const {
  bool wrapped = false;
  return DimAccess::evaluate(*this, values, wrapped);
}

int64_t DimAccess::evaluate(const Dim& dim, SymbolValues values, bool& wrapped) {
  if (dim.is_constant()) return dim.constant_;
  const Dim::Terms& terms = *dim.terms_;
  const auto operand = [&](std::size_t index) { return evaluate(terms.operands[index], values, wrapped); };
  switch (terms.kind) {
    case Kind::polynomial: {
      int64_t total = 0;
      for (const Term& term : terms.sum) {
        int64_t part = term.coefficient;
        for (const Dim& factor : term.factors) {
          if (__builtin_mul_overflow(part, evaluate(factor, values, wrapped), &part)) wrapped = true;
        }
        if (__builtin_add_overflow(total, part, &total)) wrapped = true;
      }
      return total;
    }
    case Kind::floor_div:
      return floor_quotient(operand(0), operand(1));
    case Kind::min:
      return std::min(operand(0), operand(1));
    case Kind::max:
      return std::max(operand(0), operand(1));
    case Kind::broadcast:
      for (const Dim& size : terms.operands) {
        if (const int64_t value = evaluate(size, values, wrapped); value != 1) return value;
      }
      return 1;
    case Kind::equal:
      return static_cast<int64_t>(operand(0) == operand(1));
    case Kind::less:
      return static_cast<int64_t>(operand(0) < operand(1));
    case Kind::select:
      return operand(operand(0) != 0 ? 1 : 2);
    default:
      PROPFAN_ASSERT(terms.symbol < std::ssize(values));
      return values[static_cast<std::size_t>(terms.symbol)];
  }
}

Dim Dim::transform(const std::function<Dim(const Dim&)>& replace) const {
  if (is_constant()) return *this;
  if (is_symbol()) return replace(*this);
  if (kind() == Kind::polynomial) {
    Dim total;
    for (const Term& term : terms_->sum) {
      Dim part = term.coefficient;
      for (const Dim& factor : term.factors) part = part * factor.transform(replace);
      total = total + part;
    }
    return total;
  }
  Dims operands;
  for (const Dim& operand : terms_->operands) operands.push_back(operand.transform(replace));
  if (operands == terms_->operands) return replace(*this);
  Dim rebuilt = DimAccess::apply(kind(), operands);
  // Simplification may leave an operand, which is done, or a sum around a new atom of this kind.
  if (std::ranges::find(operands, rebuilt) != operands.end()) return rebuilt;
  return rebuilt.kind() == kind() ? replace(rebuilt) : rebuilt;
}

void Dim::collect_symbols(std::vector<int>& numbers) const {
  if (is_constant()) return;
  if (is_symbol() && std::ranges::find(numbers, terms_->symbol) == numbers.end()) numbers.push_back(terms_->symbol);
  for (const Dim& operand : terms_->operands) operand.collect_symbols(numbers);
  for (const Term& term : terms_->sum) {
    for (const Dim& factor : term.factors) factor.collect_symbols(numbers);
  }
}

bool operator==(const Dim& a, const Dim& b) { return a.hash() == b.hash() && DimAccess::compare(a, b) == 0; }

Dim operator+(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return wrapping_add(a.constant(), b.constant());
  if (a == 0 || b == 0) return a == 0 ? b : a;
  std::vector<Term> terms = DimAccess::terms_of(a);
  for (Term& term : DimAccess::terms_of(b)) terms.push_back(std::move(term));
  return DimAccess::from_terms(std::move(terms));
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return wrapping_multiply(a.constant(), b.constant());
  if (a == 1 || b == 1) return a == 1 ? b : a;
  const std::vector<Term> left = DimAccess::terms_of(a);
  const std::vector<Term> right = DimAccess::terms_of(b);
  // Before the work of multiplying out.
  if (left.size() > 1 && right.size() > 1) {
    check_parts(left.size() * DimAccess::parts(b) + right.size() * DimAccess::parts(a));
  }
  std::vector<Term> terms;
  for (const Term& x : left) {
    for (const Term& y : right) {
      Term& term = terms.emplace_back(wrapping_multiply(x.coefficient, y.coefficient));
      std::ranges::merge(x.factors, y.factors, std::back_inserter(term.factors), is_before);
    }
  }
  return DimAccess::from_terms(std::move(terms));
}

Dim operator-(const Dim& a) { return a * -1; }
Dim operator-(const Dim& a, const Dim& b) { return a + -b; }

Dim product(std::span<const Dim> dims) {
  Dim result = 1;
  for (const Dim& dim : dims) result = result * dim;
  return result;
}

Dims dense_strides(const Dims& shape) {
  Dims strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

bool is_static(std::span<const Dim> dims) { return std::ranges::all_of(dims, &Dim::is_constant); }

Dims to_dims(std::span<const int64_t> numbers) { return {numbers.begin(), numbers.end()}; }

Shape evaluate(std::span<const Dim> dims, SymbolValues values) {
  Shape shape;
  shape.reserve(dims.size());
  for (const Dim& dim : dims) shape.push_back(dim.evaluate(values));
  return shape;
}

}  // namespace propfan
