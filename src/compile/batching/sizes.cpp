// Moves the number of rows out of quotients, comparisons and choices, so that a size shows how it depends on it.
#include "compile/batching/sizes.h"

#include <algorithm>
#include <numeric>

namespace propfan::compile::batching {
namespace {

using Kind = Dim::Kind;

Dim with_rows(const Dim& size, const Dim& rows) {
  return size.transform([&](const Dim& atom) { return atom == row_count() ? rows : atom; });
}

/// A symbol may be 0, so one more than it stands for a number of rows.
Dim with_some_rows(const Dim& size) { return with_rows(size, row_count() + 1); }

Dim factor_out_of_select(const Dim& condition, const Dim& a, const Dim& b) {
  const Dim fixed = per_row(condition).value_or(condition);
  const std::optional<Dim> each_a = per_row(a), each_b = per_row(b);
  return each_a && each_b ? row_count() * select(fixed, *each_a, *each_b) : select(fixed, a, b);
}

Dim factor_out_rows(const Dim& atom) {
  if (is_fixed(atom)) return atom;
  if (Dim value = with_some_rows(atom); value.is_constant()) return value;
  const Dims& x = atom.operands();
  if (atom.kind() == Kind::select) return factor_out_of_select(x[0], x[1], x[2]);
  if (atom.kind() == Kind::min || atom.kind() == Kind::max) {
    for (const std::size_t low : {0, 1}) {
      if (with_some_rows(less_equal(x[low], x[1 - low])) == 1) return x[atom.kind() == Kind::min ? low : 1 - low];
    }
  }
  Dims each;
  for (const Dim& operand : x) {
    const std::optional<Dim> share = per_row(operand);
    if (!share) return atom;
    each.push_back(*share);
  }
  // clang-format off
  switch (atom.kind()) {
    case Kind::floor_div: return floor_div(each[0], each[1]);
    case Kind::equal: return equal(each[0], each[1]);
    case Kind::less: return less(each[0], each[1]);
    case Kind::min: return row_count() * min(each[0], each[1]);
    case Kind::max: return row_count() * max(each[0], each[1]);
    // With several rows none of the sizes is 1, so a run fails unless they are equal.
    case Kind::broadcast: return row_count() * std::accumulate(each.begin(), each.end(), Dim(1), broadcast);
    default: return atom;
  }
  // clang-format on
}

}  // namespace

Dim row_count() { return Dim::symbol(0); }

bool is_fixed(const Dim& size) {
  std::vector<int> symbols;
  size.collect_symbols(symbols);
  return std::ranges::count(symbols, row_count().symbol_number()) == 0;
}

std::optional<Dim> per_row(const Dim& size) {
  const Dim share = with_rows(size, 1);
  return size == row_count() * share ? std::optional(share) : std::nullopt;
}

Sizes::Sizes()
    : translate_([this](const Dim& atom) {
        return atom.is_symbol() ? meanings_.at(atom.symbol_number()) : factor_out_rows(atom);
      }) {}

void Sizes::define(const Dim& symbol, const Dim& meaning) {
  if (symbol.is_symbol()) meanings_.try_emplace(symbol.symbol_number(), meaning);
}

Dim Sizes::operator()(const Dim& size) { return translate_(size); }

Dims Sizes::operator()(Dims sizes) {
  for (Dim& size : sizes) size = (*this)(size);
  return sizes;
}

}  // namespace propfan::compile::batching
