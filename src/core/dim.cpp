// Dims as polynomials: their order, their canonical form and the ring operations.
#include "core/dim.h"

#include <algorithm>
#include <numeric>

#include "core/dim_terms.h"
#include "core/error.h"

namespace propfan {
namespace {

using Kind = Dim::Kind;
using std::int64_t;

/// A polynomial beyond these is no longer opened, and a product that would pass them is not multiplied out. Later
/// sizes have it as one factor, so that no operation costs more than a fixed amount.
constexpr std::size_t most_terms = 64;
constexpr std::size_t most_factors = 256;  // in all terms together

std::size_t factor_count(const std::vector<Term>& sum) {
  std::size_t count = 0;
  for (const Term& term : sum) count += term.factors.size();
  return count;
}

template <class T>
int order(T a, T b) {
  return a < b ? -1 : static_cast<int>(b < a);
}

int compare_lists(const Dims& a, const Dims& b) {
  if (a.size() != b.size()) return order(b.size(), a.size());
  const auto [x, y] = std::ranges::mismatch(a, b);
  return x == a.end() ? 0 : DimAccess::compare(*x, *y);
}

}  // namespace

int DimAccess::compare(const Dim& a, const Dim& b) {
  if (a.kind() != b.kind()) return order(a.kind(), b.kind());
  if (a.is_constant()) return order(a.constant_, b.constant_);
  const Dim::Terms& x = *a.terms_;
  const Dim::Terms& y = *b.terms_;
  if (x.symbol != y.symbol) return order(x.symbol, y.symbol);
  return x.hash != y.hash ? order(x.hash, y.hash) : order(x.serial, y.serial);
}

Dim DimAccess::atom(Kind kind, Dims operands) {
  Dim::Terms terms;
  terms.kind = kind;
  terms.operands = std::move(operands);
  return make(std::move(terms));
}

std::vector<Term> DimAccess::terms_of(const Dim& dim) {
  if (dim.kind() == Kind::polynomial) {
    const std::vector<Term>& sum = dim.terms_->sum;
    if (sum.size() <= most_terms && factor_count(sum) <= most_factors) return sum;
  }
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

Dim Dim::symbol(int number, bool may_be_negative) {
  Terms terms;
  terms.kind = may_be_negative ? Kind::value : Kind::size;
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
    divisor = std::gcd(divisor, term.coefficient == std::numeric_limits<int64_t>::min() ? 1 : term.coefficient);
  }
  return divisor;
}

bool operator==(const Dim& a, const Dim& b) { return a.terms_ == b.terms_ && a.constant_ == b.constant_; }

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
  if (a == 0 || b == 0) return 0;
  std::vector<Term> left = DimAccess::terms_of(a);
  std::vector<Term> right = DimAccess::terms_of(b);
  if (left.size() * right.size() > most_terms ||
      left.size() * factor_count(right) + right.size() * factor_count(left) > most_factors) {
    left = {Term{1, {a}}};
    right = {Term{1, {b}}};
  }
  std::vector<Term> terms;
  for (const Term& x : left) {
    for (const Term& y : right) {
      Term& term = terms.emplace_back(wrapping_multiply(x.coefficient, y.coefficient));
      std::ranges::merge(x.factors, y.factors, std::back_inserter(term.factors), DimAccess::is_before);
    }
  }
  return DimAccess::from_terms(std::move(terms));
}

Dim operator-(const Dim& a) { return a * -1; }
Dim operator-(const Dim& a, const Dim& b) { return a + -b; }

Dim product(std::span<const Dim> dims) {
  // Constants apart, so that they make one new node and not one each.
  Dim number = 1;
  Dim rest = 1;
  for (const Dim& dim : dims) {
    Dim& part = dim.is_constant() ? number : rest;
    part = part * dim;
  }
  return rest * number;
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
