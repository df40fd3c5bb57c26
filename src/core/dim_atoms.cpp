// The operations on Dims that make atoms, and the identities that avoid them.
#include <algorithm>
#include <numeric>
#include <optional>

#include "core/dim_terms.h"
#include "core/error.h"

namespace propfan {
namespace {

using Kind = Dim::Kind;
using std::int64_t;

constexpr auto is_before = DimAccess::is_before;
/// Beyond this many operands a broadcast is one operand of the next, so that a sum of n inputs does not take n^2 room.
constexpr std::size_t most_broadcast_sizes = 64;

Dim unordered_atom(Kind kind, const Dim& a, const Dim& b) {
  return DimAccess::atom(kind, is_before(a, b) ? Dims{a, b} : Dims{b, a});
}

/// For a product that was not multiplied out.
std::optional<Dim> without_factor(const Dim& dim, const Dim& factor) {
  std::vector<Term> terms = DimAccess::terms_of(dim);
  for (Term& term : terms) {
    const auto found = std::ranges::find(term.factors, factor);
    if (found == term.factors.end()) return std::nullopt;
    term.factors.erase(found);
  }
  return DimAccess::from_terms(std::move(terms));
}

/// Long division by leading terms.
std::optional<Dim> exact_quotient(Dim rest, const Dim& divisor) {
  const Term lead = DimAccess::terms_of(divisor)[0];
  Dim quotient;
  for (int step = 0; step < 64 && is_moderate(rest); ++step) {
    if (rest == 0) return quotient;
    const Term top = DimAccess::terms_of(rest)[0];
    if (top.coefficient % lead.coefficient != 0 || !std::ranges::includes(top.factors, lead.factors, is_before)) break;
    Term part{top.coefficient / lead.coefficient};
    std::ranges::set_difference(top.factors, lead.factors, std::back_inserter(part.factors), is_before);
    const Dim factor = DimAccess::from_terms({part});
    quotient = quotient + factor;
    rest = rest - factor * divisor;
  }
  return std::nullopt;
}

Dim divide_by_positive(const Dim& a, int64_t divisor) {
  std::vector<Term> whole;
  std::vector<Term> rest;
  int64_t offset = 0;
  int64_t common = divisor;
  for (Term& term : DimAccess::terms_of(a)) {
    if (term.factors.empty()) {
      offset = term.coefficient;
    } else if (term.coefficient % divisor == 0) {
      whole.push_back({term.coefficient / divisor, std::move(term.factors)});
    } else {
      common = std::gcd(common, term.coefficient);
      rest.push_back(std::move(term));
    }
  }
  const int64_t carried = floor_quotient(offset, divisor);
  Dim outside = DimAccess::from_terms(std::move(whole)) + carried;
  if (rest.empty()) return outside;
  offset = (offset - carried * divisor) / common;
  divisor /= common;
  for (Term& term : rest) term.coefficient /= common;
  const Dim inner = DimAccess::from_terms(std::move(rest));
  // Strided layers nest: (x / c + k) / d is (x + k * c) / (c * d).
  if (inner.kind() == Kind::floor_div && inner.operands()[1].is_constant()) {
    const int64_t first = inner.operands()[1].constant();
    constexpr int64_t limit = int64_t{1} << 30;
    if (first > 0 && first < limit && divisor < limit) {
      return outside + floor_div(inner.operands()[0] + offset * first, first * divisor);
    }
  }
  return outside + DimAccess::atom(Kind::floor_div, {inner + offset, divisor});
}

/// Whether `size` is among those that `whole` broadcasts.
bool takes_part(const Dim& size, const Dim& whole) {
  // Only the newest full broadcasts are searched: to miss a size costs one operand more.
  const Dim* next = &whole;
  for (int level = 0; level < 16 && next != nullptr && next->kind() == Kind::broadcast; ++level) {
    const Dims& sizes = next->operands();
    if (std::ranges::binary_search(sizes, size, is_before)) return true;
    const auto inner = std::ranges::find(sizes, Kind::broadcast, &Dim::kind);
    next = inner != sizes.end() ? &*inner : nullptr;
  }
  return false;
}

Dim broadcast_all(const Dims& all) {
  // A size that cannot be 1 is the result.
  const auto fixed = std::ranges::find_if(all, [](const Dim& size) { return size.is_constant() && size != 1; });
  if (fixed != all.end()) return *fixed;
  const auto large = std::ranges::find_if(all, [](const Dim& size) { return size.lower() > 1; });
  if (large != all.end()) return *large;
  Dims sizes;
  for (const Dim& size : all) {
    if (size.kind() == Kind::broadcast && size.operands().size() < most_broadcast_sizes) {
      sizes.insert(sizes.end(), size.operands().begin(), size.operands().end());
    } else if (size != 1) {
      sizes.push_back(size);
    }
  }
  std::ranges::sort(sizes, is_before);
  sizes.erase(std::ranges::unique(sizes).begin(), sizes.end());
  if (sizes.size() < 2) return sizes.empty() ? 1 : sizes[0];
  return DimAccess::atom(Kind::broadcast, std::move(sizes));
}

}  // namespace

Dim floor_div(const Dim& a, const Dim& b) {
  if (a == 0 || b == 0) return 0;
  if (b == 1) return a;
  if (a.is_constant() && b.is_constant()) return floor_quotient(a.constant(), b.constant());
  if (is_moderate(a) && is_moderate(b)) {
    if (b.is_constant()) return b.constant() > 0 ? divide_by_positive(a, b.constant()) : floor_div(-a, -b);
    if (const std::optional<Dim> quotient = without_factor(a, b)) return *quotient;
    if (const std::optional<Dim> quotient = exact_quotient(a, b)) return *quotient;
  }
  return DimAccess::atom(Kind::floor_div, {a, b});
}

Dim ceil_div(const Dim& a, const Dim& b) {
  if (!a.is_constant() && b.is_constant() && b.constant() > 0 && is_moderate(b)) return floor_div(a + b - 1, b);
  return -floor_div(-a, b);
}

Dim floor_mod(const Dim& a, const Dim& b) { return b == 0 ? 0 : a - floor_div(a, b) * b; }

Dim min(const Dim& a, const Dim& b) {
  if (always_below(a, b, 0)) return a;
  return always_below(b, a, 0) ? b : unordered_atom(Kind::min, a, b);
}

Dim max(const Dim& a, const Dim& b) {
  if (always_below(a, b, 0)) return b;
  return always_below(b, a, 0) ? a : unordered_atom(Kind::max, a, b);
}

Dim broadcast(const Dim& a, const Dim& b) {
  if (a == b || b == 1 || takes_part(b, a)) return a;
  return a == 1 || takes_part(a, b) ? b : broadcast_all({a, b});
}

Dim equal(const Dim& a, const Dim& b) {
  if (a == b) return 1;
  return always_below(a, b, 1) || always_below(b, a, 1) ? 0 : unordered_atom(Kind::equal, a, b);
}

Dim less(const Dim& a, const Dim& b) {
  if (always_below(a, b, 1)) return 1;
  return always_below(b, a, 0) ? 0 : DimAccess::atom(Kind::less, {a, b});
}

Dim less_equal(const Dim& a, const Dim& b) { return 1 - less(b, a); }

Dim select(const Dim& condition, const Dim& a, const Dim& b) {
  if (a == b || condition.lower() > 0 || condition.upper() < 0) return a;
  return condition == 0 ? b : DimAccess::atom(Kind::select, {condition, a, b});
}

Dim DimAccess::apply(Kind kind, const Dims& operands) {
  switch (kind) {
    case Kind::floor_div:
      return floor_div(operands.at(0), operands.at(1));
    case Kind::min:
      return min(operands.at(0), operands.at(1));
    case Kind::max:
      return max(operands.at(0), operands.at(1));
    case Kind::equal:
      return equal(operands.at(0), operands.at(1));
    case Kind::less:
      return less(operands.at(0), operands.at(1));
    case Kind::select:
      return select(operands.at(0), operands.at(1), operands.at(2));
    default:
      PROPFAN_ASSERT(kind == Kind::broadcast);
      return broadcast_all(operands);
  }
}

}  // namespace propfan
