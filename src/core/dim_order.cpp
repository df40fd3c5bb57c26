// Proves that one size is never above another. This keeps the formulas of "pad or slice, then cut back" short: they end
// at the size from which they began.
#include <algorithm>

#include "core/dim_terms.h"

namespace propfan {
namespace {

using Kind = Dim::Kind;
using std::int64_t;

/// Of one proof, so that it costs the same however deep the formulas are.
constexpr int most_steps = 32;
/// Of coefficients. A step multiplies one of each kind.
constexpr int64_t largest_in_operand = int64_t{1} << 24;
constexpr int64_t largest_in_sum = int64_t{1} << 30;

bool has_coefficients_below(const Dim& dim, int64_t limit) {
  const auto is_small = [&](int64_t number) { return number < limit && number > -limit; };
  if (dim.is_constant()) return is_small(dim.constant());
  return std::ranges::all_of(DimAccess::inside(dim).sum, is_small, &Term::coefficient);
}

/// Whether a step of a proof may compute with it as with a whole number: nothing in it, or made of it, wraps.
bool is_tame(const Dim& dim) {
  const bool is_bounded =
      dim.lower() != std::numeric_limits<int64_t>::min() && dim.upper() != std::numeric_limits<int64_t>::max();
  return has_coefficients_below(dim, largest_in_operand) && (is_bounded || dim.kind() != Kind::polynomial);
}

bool is_refuted(const Dim& a, const Dim& b, int gap) {
  for (std::size_t i = 0; i < Samples().size(); ++i) {
    const int64_t x = DimAccess::sample(a, i);
    const int64_t y = DimAccess::sample(b, i);
    if (x > y || (x == y && gap > 0)) return true;
  }
  return false;
}

class Proof {
 public:
  bool is_below(const Dim& a, const Dim& b, int gap) {
    if (a.upper() < b.lower() || (gap == 0 && (a == b || a.upper() == b.lower()))) return true;
    if (is_refuted(a, b, gap) || --steps_ < 0) return false;
    const bool can_subtract = is_moderate(a) && is_moderate(b);
    const Dim difference = can_subtract ? b - a : 0;
    if (can_subtract && difference.lower() >= gap) return true;
    const auto below_b = [&](const Dim& part) { return is_below(part, b, gap); };
    const auto above_a = [&](const Dim& part) { return is_below(a, part, gap); };
    return (a.kind() == Kind::min && std::ranges::any_of(a.operands(), below_b)) ||
           (b.kind() == Kind::max && std::ranges::any_of(b.operands(), above_a)) ||
           (a.kind() == Kind::max && std::ranges::all_of(a.operands(), below_b)) ||
           (b.kind() == Kind::min && std::ranges::all_of(b.operands(), above_a)) ||
           (is_tame(a) && is_tame(b) && is_never_negative(difference - gap));
  }

 private:
  /// Replaces one atom of the sum after another by what bounds it.
  bool is_never_negative(const Dim& sum) {
    if (sum.lower() >= 0) return true;
    if (is_refuted(0, sum, 0) || !has_coefficients_below(sum, largest_in_sum)) return false;
    std::vector<Term> terms = DimAccess::terms_of(sum);
    std::erase_if(terms, [](const Term& term) { return term.factors.size() != 1; });
    // The outermost first, since what it is made of may cancel against the others.
    std::ranges::stable_sort(terms, std::greater(), [](const Term& term) { return DimAccess::parts(term.factors[0]); });
    return std::ranges::any_of(terms,
                               [&](const Term& term) { return holds_without(sum, term.coefficient, term.factors[0]); });
  }

  bool holds_without(const Dim& sum, int64_t weight, const Dim& atom) {
    const Kind kind = atom.kind();
    const bool is_choice = kind == Kind::min || kind == Kind::max;
    const bool is_quotient =
        kind == Kind::floor_div && atom.operands()[1].is_constant() && atom.operands()[1].constant() > 0;
    if (!(is_choice || is_quotient) || !std::ranges::all_of(atom.operands(), is_tame) || --steps_ < 0) return false;
    const Dims& operands = atom.operands();
    const Dim rest = sum - weight * atom;
    if (!has_coefficients_below(rest, largest_in_sum)) return false;
    if (is_quotient) {
      // k * div(a, k) lies from a - (k - 1) to a, and a whole number is at least 0 if k times it is above -k.
      const int64_t k = operands[1].constant();
      return is_never_negative(k * rest + weight * (operands[0] - (weight > 0 ? k - 1 : 0)) + (k - 1));
    }
    const auto holds_with = [&](const Dim& operand) { return is_never_negative(rest + weight * operand); };
    const bool each_is_a_bound = (kind == Kind::max) == (weight > 0);
    return each_is_a_bound ? std::ranges::any_of(operands, holds_with) : std::ranges::all_of(operands, holds_with);
  }

  int steps_ = most_steps;
};

}  // namespace

bool is_moderate(const Dim& dim) { return has_coefficients_below(dim, int64_t{1} << 60); }

bool always_below(const Dim& a, const Dim& b, int gap) { return Proof().is_below(a, b, gap); }

}  // namespace propfan
