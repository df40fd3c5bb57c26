// The inside of a Dim, for the files that implement it.
#pragma once

#include <array>

#include "core/dim.h"

namespace propfan {

/// A coefficient times a product of factors, which are sorted. The constant term has none. A factor is an atom, or a
/// polynomial that was too large to multiply out.
struct Term {
  std::int64_t coefficient = 0;
  Dims factors = {};

  friend bool operator==(const Term&, const Term&) = default;
};

/// A formula of up to this many symbols, numbers and operations is cheapest to evaluate and to write as a tree.
constexpr std::size_t most_short_parts = 48;
constexpr std::size_t most_listed_symbols = 64;

/// A size's values for a few fixed choices of all symbols. One of them refutes most false claims about it at once.
using Samples = std::array<std::int64_t, 4>;

/// Either an atom or a sum of terms, in descending graded order, that is neither constant nor a lone factor. Equal
/// ones are one object, so Dims form a graph that grows with the model, though as trees they may double in each layer.
struct Dim::Terms {
  Kind kind = Kind::polynomial;
  int symbol = -1;
  Dims operands;
  std::vector<Term> sum;

  // What follows from those.
  std::int64_t lower = 0;  // the ends of int64 stand for "no bound"
  std::int64_t upper = 0;
  std::uint64_t hash = 0;
  std::uint64_t serial = 0;  // unlike an address, never that of a later node
  Samples samples = {};
  std::size_t parts = 1;     // as a tree, counted no further than `most_short_parts + 1`
  std::vector<int> symbols;  // in the order in which they appear; empty if over `most_listed_symbols`
  int last_symbol = -1;
  bool has_value_symbol = false;
  bool has_select = false;
};

struct DimAccess {
  static const Dim::Terms& inside(const Dim& dim) { return *dim.terms_; }
  static std::size_t parts(const Dim& dim) { return dim.terms_ ? dim.terms_->parts : 1; }
  static bool is_short(const Dim& dim) { return parts(dim) <= most_short_parts; }
  static std::int64_t sample(const Dim& dim, std::size_t index) {
    return dim.terms_ ? dim.terms_->samples[index] : dim.constant_;
  }
  /// Finds the node with that kind, symbol, operands and sum, or completes and adds it.
  static Dim make(Dim::Terms terms);
  static Dim atom(Dim::Kind kind, Dims operands);
  /// A large polynomial is the one factor of one term.
  static std::vector<Term> terms_of(const Dim& dim);
  /// Sorts and merges.
  static Dim from_terms(std::vector<Term> terms);
  /// Builds an atom of that kind through the function that simplifies it.
  static Dim apply(Dim::Kind kind, const Dims& operands);
  /// Sets `wrapped` if a sum or a product on the way does not fit 64 bits. Each thread remembers its results for long
  /// formulas until the symbols change, so that all sizes of a plan together cost one pass over their graph.
  static std::int64_t evaluate(const Dim& dim, SymbolValues values, bool& wrapped);
  /// A total order, which is the same in every process unless hashes collide.
  static int compare(const Dim& a, const Dim& b);
  static bool is_before(const Dim& a, const Dim& b) { return compare(a, b) < 0; }
};

struct DimHash {
  std::size_t operator()(const Dim& dim) const { return dim.hash(); }
};

/// Huge constants stand for "to the end" in slices, and a difference with one would wrap.
bool is_moderate(const Dim& dim);
/// Whether `a + gap <= b` is known to hold always, for a gap of 0 or 1.
bool always_below(const Dim& a, const Dim& b, int gap);

/// Arithmetic wraps, as int64 tensors do.
inline std::int64_t wrapping_add(std::int64_t a, std::int64_t b) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b));
}

inline std::int64_t wrapping_multiply(std::int64_t a, std::int64_t b) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
}

inline std::int64_t floor_quotient(std::int64_t a, std::int64_t b) {
  if (b == 0 || b == -1) return wrapping_multiply(a, b);
  return (a / b) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

}  // namespace propfan
