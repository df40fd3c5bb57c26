// The canonical form of an Index, its bounds, and division.
#include "backends/cuda/codegen/index.h"

#include <algorithm>
#include <numeric>

#include "core/dim_terms.h"
#include "core/error.h"

namespace propfan::cuda {
namespace {

using std::int64_t;
using Terms = std::vector<Index::Term>;

int sign_of(const Dim& dim) { return dim.lower() >= 0 ? 1 : dim.upper() <= 0 ? -1 : 0; }

/// Absent unless `divisor` is known to leave no remainder.
std::optional<Dim> divide_exactly(const Dim& dim, const Dim& divisor) {
  if (divisor.is_constant() && dim.known_divisor() % divisor.constant() != 0) return std::nullopt;
  Dim quotient = floor_div(dim, divisor);
  if (!divisor.is_constant() && quotient * divisor != dim) return std::nullopt;
  return quotient;
}

int64_t constant_part(const Dim& dim) {
  const std::vector<Term> terms = DimAccess::terms_of(dim);
  return !terms.empty() && terms.back().factors.empty() ? terms.back().coefficient : 0;
}

int64_t divisor_of_weights(const Index& index) {
  int64_t divisor = 0;
  for (const Index::Term& term : index.terms()) divisor = std::gcd(divisor, term.weight.known_divisor());
  return divisor;
}

bool is_always_below(const std::optional<Dim>& a, const Dim& b) { return a && less(*a, b) == 1; }

bool lies_within(const Index& index, const Dim& size) {
  return index.is_never_negative() && is_always_below(index.bounds().highest, size);
}

Index scaled(const Index& index, const Dim& factor, int sign) {
  if (factor == 1) return index;
  Terms terms = index.terms();
  for (Index::Term& term : terms) term = {term.atom, term.weight * factor, term.sign * sign};
  return {std::move(terms), index.offset() * factor};
}

/// Whether `high` is the next digit after `low`, with the weight that it has in their number.
bool continues(const Index::Term& low, const Index::Term& high) {
  const Index::Atom& a = *low.atom;
  const Index::Atom& b = *high.atom;
  return a.variable.empty() && b.variable.empty() && &a != &b && a.count && a.of == b.of &&
         b.unit == a.unit * *a.count && high.weight == low.weight * *a.count;
}

/// Makes one digit of each two neighbours, which in the end gives back the number that was split.
Index join_digits(const Index& sum) {
  for (const Index::Term& low : sum.terms()) {
    for (const Index::Term& high : sum.terms()) {
      if (!continues(low, high)) continue;
      Terms others = sum.terms();
      std::erase(others, low);
      std::erase(others, high);
      std::optional<Dim> count = high.atom->count;
      if (count) count = *count * low.atom->count.value_or(1);
      const Index both = Atoms::digit(low.atom->of, low.atom->unit, count);
      return Index(std::move(others), sum.offset()) + scaled(both, low.weight, low.sign);
    }
  }
  return sum;
}

/// Takes out the multiples of `size` that can be seen. What remains starts as near to 0 as it can, but may pass `size`.
Division take_multiples(const Index& position, const Dim& size) {
  Terms whole;
  Terms rest;
  for (const Index::Term& term : position.terms()) {
    if (std::optional<Dim> weight = divide_exactly(term.weight, size)) {
      whole.push_back({term.atom, std::move(*weight), term.sign});
    } else {
      rest.push_back(term);
    }
  }
  const Dim start = Index(rest, position.offset()).bounds().lowest.value_or(position.offset());
  const int64_t constant = constant_part(start);
  Dim carried = divide_exactly(start - constant, size).value_or(0);
  if (size.is_constant()) carried = carried + floor_quotient(constant, size.constant());
  return {{std::move(whole), carried}, {std::move(rest), position.offset() - carried * size}};
}

/// Factors of `size` that `position` may be made of, as in `8 * vector + lane` or `width * y + x`.
Dims likely_factors(const Index& position, const Dim& size) {
  Dims factors;
  for (const Index::Term& term : position.terms()) {
    if (term.sign == 0) continue;
    const Dim weight = term.weight * term.sign;
    factors.push_back(divide_exactly(size, weight) ? weight : std::gcd(weight.known_divisor(), size.known_divisor()));
  }
  factors.emplace_back(std::gcd(divisor_of_weights(position), size.known_divisor()));
  std::erase_if(factors, [&](const Dim& factor) { return factor == 1 || factor == size; });
  return factors;
}

/// For a position in which no multiple of `size` can be seen.
Division divide_rest(const Index& position, const Dim& size) {
  if (position.terms().empty()) return {floor_div(position.offset(), size), floor_mod(position.offset(), size)};
  if (lies_within(position, size)) return {0, position};
  for (const Dim& factor : likely_factors(position, size)) {
    const auto [outer, inner] = take_multiples(position, factor);
    if (!lies_within(inner, factor)) continue;
    const Division division = divide(outer, floor_div(size, factor));
    return {division.quotient, times_size(division.remainder, factor) + inner};
  }
  if (const Index::Atom& atom = *position.terms()[0].atom; position == Index(atom) && atom.variable.empty()) {
    const std::optional<Dim> count = atom.count ? divide_exactly(*atom.count, size) : std::nullopt;
    if (count || !atom.count) {
      return {Atoms::digit(atom.of, atom.unit * size, count), Atoms::digit(atom.of, atom.unit, size)};
    }
  }
  return {Atoms::digit(position, size, std::nullopt), Atoms::digit(position, 1, size)};
}

Index::Bounds bounds_of_quotient(const Index& of, const Dim& unit) {
  Index::Bounds bounds = of.bounds();
  if (bounds.lowest) bounds.lowest = of.is_never_negative() ? 0 : floor_div(*bounds.lowest, unit);
  if (bounds.highest) {
    const std::optional<Dim> count = divide_exactly(*bounds.highest + 1, unit);
    bounds.highest = count ? *count - 1 : floor_div(*bounds.highest, unit);
  }
  return bounds;
}

}  // namespace

Index::Index(std::vector<Term> terms, Dim offset) : offset_(std::move(offset)) {
  std::ranges::sort(terms, {}, [](const Term& term) { return term.atom->number; });
  for (Term& term : terms) {
    if (terms_.empty() || terms_.back().atom != term.atom) {
      terms_.push_back(std::move(term));
      continue;
    }
    Term& same = terms_.back();
    same.weight = same.weight + term.weight;
    if (same.sign != term.sign) same.sign = sign_of(same.weight);
  }
  std::erase_if(terms_, [](const Term& term) { return term.weight == 0; });
}

Index::Bounds Index::bounds() const {
  Bounds total{offset_, offset_};
  for (const Term& term : terms_) {
    const auto add = [&](std::optional<Dim>& sum, const std::optional<Dim>& part) {
      sum = sum && part && term.sign != 0 ? std::optional(*sum + *part * term.weight) : std::nullopt;
    };
    const Bounds& own = term.atom->bounds;
    add(total.lowest, term.sign > 0 ? own.lowest : own.highest);
    add(total.highest, term.sign > 0 ? own.highest : own.lowest);
  }
  return total;
}

bool Index::is_never_negative() const {
  const std::optional<Dim> lowest = bounds().lowest;
  return lowest && lowest->lower() >= 0;
}

int64_t Index::known_divisor() const { return std::gcd(divisor_of_weights(*this), offset_.known_divisor()); }

bool Index::is_early() const {
  return std::ranges::all_of(terms_, [](const Term& term) { return term.atom->is_early; });
}

std::string Index::key() const {
  std::string key = to_string(offset_);
  for (const Term& term : terms_) key += text(" + #{} * ({})", term.atom->number, to_string(term.weight));
  return key;
}

Index Atoms::intern(Index::Atom atom) {
  const std::string key =
      text("{}; {}; {}; {}", atom.variable, atom.of.key(), to_string(atom.unit), to_string(atom.count.value_or(-1)));
  const Index::Atom*& known = by_key_[key];
  if (known == nullptr) {
    atom.table = this;
    atom.number = atoms_.size();
    atom.bounds = atom.count ? Index::Bounds{0, *atom.count - 1} : bounds_of_quotient(atom.of, atom.unit);
    known = &atoms_.emplace_back(std::move(atom));
  }
  return Index(*known);
}

Index Atoms::variable(const std::string& name, const Dim& count, bool is_early) {
  if (count.upper() <= 1) return 0;
  return intern({.variable = name, .count = count, .is_early = is_early});
}

Index Atoms::digit(const Index& of, const Dim& unit, std::optional<Dim> count) {
  if (count == Dim(1) || lies_within(of, unit)) return 0;
  if (count && lies_within(of, unit * *count)) count.reset();
  if (unit == 1 && !count) return of;
  return of.terms().at(0).atom->table->intern({.of = of, .unit = unit, .count = count, .is_early = of.is_early()});
}

Index operator+(const Index& a, const Index& b) {
  Terms terms = a.terms();
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return join_digits({std::move(terms), a.offset() + b.offset()});
}

Index operator-(const Index& a, const Index& b) { return a + b * -1; }
Index operator*(const Index& a, const Dim& factor) { return scaled(a, factor, sign_of(factor)); }
Index times_size(const Index& a, const Dim& size) { return scaled(a, size, 1); }

Division divide(const Index& position, const Dim& size) {
  if (size == 1) return {position, 0};
  if (size.upper() <= 0) return {0, 0};
  const auto [whole, rest] = take_multiples(position, size);
  const Division division = divide_rest(rest, size);
  return {whole + division.quotient, division.remainder};
}

Indices split_position(const Index& position, const Dims& shape) {
  Indices result(shape.size());
  Index rest = position;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (product(std::span(shape).first(axis)) == 1) {
      result[axis] = shape[axis] == 1 ? 0 : rest;
      break;
    }
    Division division = divide(rest, shape[axis]);
    result[axis] = std::move(division.remainder);
    rest = std::move(division.quotient);
  }
  return result;
}

Index join_position(const Indices& position, const Dims& shape) {
  Index offset;
  for (std::size_t axis = 0; axis < position.size(); ++axis) offset = times_size(offset, shape[axis]) + position[axis];
  return offset;
}

Index strided_offset(const Indices& position, const Dims& strides) {
  Index offset;
  for (std::size_t axis = 0; axis < position.size(); ++axis) offset = offset + position[axis] * strides[axis];
  return offset;
}

bool Condition::is_early() const { return std::ranges::all_of(negatives, &Index::is_early); }

std::string Condition::key() const {
  std::string key;
  for (const Index& negative : negatives) key += negative.key() + " < 0; ";
  return key;
}

Condition is_below(const Index& a, const Index& b) {
  const Index difference = a - b;
  if (is_always_below(difference.bounds().highest, 0)) return {};
  if (difference.is_never_negative()) return {{0}};
  const Dim& offset = difference.offset();
  const int64_t common = std::gcd(divisor_of_weights(difference), (offset - constant_part(offset)).known_divisor());
  return {{common > 1 ? divide(difference, common).quotient : difference}};
}

Condition operator&(Condition a, const Condition& b) {
  for (const Index& negative : b.negatives) {
    if (std::ranges::find(a.negatives, negative) == a.negatives.end()) a.negatives.push_back(negative);
  }
  return a;
}

}  // namespace propfan::cuda
