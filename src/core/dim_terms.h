// The inside of a Dim, for the files that implement it.
#pragma once

#include "core/dim.h"

namespace propfan {

/// A coefficient times a product of atoms, which are sorted. The constant term has none.
struct Term {
  std::int64_t coefficient = 0;
  Dims factors = {};
};

/// Either an atom or a sum of terms, in descending graded order, that is neither constant nor a lone atom.
struct Dim::Terms {
  Kind kind = Kind::polynomial;
  int symbol = -1;
  Dims operands;
  std::vector<Term> sum;
  std::int64_t lower = 0;  // the ends of int64 stand for "no bound"
  std::int64_t upper = 0;
  std::uint64_t hash = 0;
  std::size_t parts = 1;  // as core/limits.h counts them
  int depth = 0;
};

struct DimAccess {
  static const Dim::Terms& inside(const Dim& dim) { return *dim.terms_; }
  /// What it costs to evaluate, transform or write: shared parts count each time.
  static std::size_t parts(const Dim& dim) { return dim.terms_ ? dim.terms_->parts : 1; }
  static int depth(const Dim& dim) { return dim.terms_ ? dim.terms_->depth : 0; }
  /// Completes the hash and the bounds. Throws ErrorCode::unsupported beyond the limits on an expression.
  static Dim make(Dim::Terms terms);
  /// A symbol from 0 to `upper`, for index arithmetic. The written form does not keep the bound.
  static Dim bounded_symbol(int number, std::int64_t upper);
  static Dim atom(Dim::Kind kind, Dims operands);
  static std::vector<Term> terms_of(const Dim& dim);
  /// Sorts and merges.
  static Dim from_terms(std::vector<Term> terms);
  /// Builds an atom of that kind through the function that simplifies it.
  static Dim apply(Dim::Kind kind, const Dims& operands);
  /// Sets `wrapped` if a sum or a product on the way does not fit 64 bits.
  static std::int64_t evaluate(const Dim& dim, SymbolValues values, bool& wrapped);
  /// A total order that does not depend on addresses.
  static int compare(const Dim& a, const Dim& b);
};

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
