// Positions inside a kernel. An Index is a weighted sum of the kernel's variables and of digits of other Indices, so
// a remainder stays a remainder and no term is much larger than the tensor that it points into. Splitting a position
// into axes and joining it again cancels, and adjacent lanes show as such.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/dim.h"

namespace propfan::cuda {

class Index {
 public:
  struct Atom;

  struct Term {
    const Atom* atom = nullptr;
    Dim weight;
    int sign = 0;  // of the weight: 1, -1, or 0 if it is not known

    friend bool operator==(const Term& a, const Term& b) { return a.atom == b.atom && a.weight == b.weight; }
  };

  /// What all threads of a launch stay within; a bound is absent if it is not known.
  struct Bounds {
    std::optional<Dim> lowest;
    std::optional<Dim> highest;
  };

  Index() = default;
  // NOLINTBEGIN(google-explicit-constructor): sizes and numbers are positions
  Index(Dim offset) : offset_(std::move(offset)) {}
  Index(std::int64_t offset) : offset_(offset) {}
  // NOLINTEND(google-explicit-constructor)
  explicit Index(const Atom& atom) : terms_{{&atom, 1, 1}} {}
  /// Brings the terms into canonical form.
  Index(std::vector<Term> terms, Dim offset);

  [[nodiscard]] const std::vector<Term>& terms() const { return terms_; }
  /// The part that is the same in all threads.
  [[nodiscard]] const Dim& offset() const { return offset_; }
  [[nodiscard]] Bounds bounds() const;
  [[nodiscard]] bool is_never_negative() const;
  /// A number that always divides it; 0 for the constant 0.
  [[nodiscard]] std::int64_t known_divisor() const;
  /// Whether it can be computed before the kernel waits for its predecessor.
  [[nodiscard]] bool is_early() const;
  /// Equal for equal Indices of one kernel.
  [[nodiscard]] std::string key() const;

  friend bool operator==(const Index&, const Index&) = default;

 private:
  std::vector<Term> terms_;  // by the numbers of their atoms
  Dim offset_;
};

using Indices = std::vector<Index>;

class Atoms;

/// A variable of the kernel, which is below `count`, or the digit `of / unit % count`.
struct Index::Atom {
  std::string variable;  // its name; empty for a digit
  Index of;
  Dim unit = 1;
  std::optional<Dim> count;  // absent for the leading digit, which is a plain quotient
  bool is_early = false;

  // Filled in by the table.
  Atoms* table = nullptr;
  std::size_t number = 0;
  Bounds bounds;
};

/// Holds each atom of one kernel once, so that Indices share them and compare them by address.
class Atoms {
 public:
  /// With values from 0 to `count` - 1.
  Index variable(const std::string& name, const Dim& count, bool is_early);
  /// `of / unit % count`, with no attempt to take `of` apart.
  static Index digit(const Index& of, const Dim& unit, std::optional<Dim> count);

 private:
  Index intern(Index::Atom atom);

  std::deque<Index::Atom> atoms_;
  std::map<std::string, const Index::Atom*> by_key_;
};

Index operator+(const Index& a, const Index& b);
Index operator-(const Index& a, const Index& b);
Index operator*(const Index& a, const Dim& factor);
/// For a factor that is a size, and so is not negative whatever its formula suggests.
Index times_size(const Index& a, const Dim& size);

struct Division {
  Index quotient;
  Index remainder;
};
/// Rounds down. A size of 0 has no valid position, so any result will do for it.
Division divide(const Index& position, const Dim& size);

/// From a position in a dense tensor to one on each axis, and back.
Indices split_position(const Index& position, const Dims& shape);
Index join_position(const Indices& position, const Dims& shape);
Index strided_offset(const Indices& position, const Dims& strides);

/// Holds if each of its Indices is negative; so by default it always holds.
struct Condition {
  Indices negatives = {};

  [[nodiscard]] bool always_holds() const { return negatives.empty(); }
  [[nodiscard]] bool is_early() const;
  [[nodiscard]] std::string key() const;

  friend bool operator==(const Condition&, const Condition&) = default;
};

/// In the form that lets adjacent lanes share it.
Condition is_below(const Index& a, const Index& b);
inline Condition is_at_least(const Index& a, const Index& b) { return is_below(b - 1, a); }
Condition operator&(Condition a, const Condition& b);

}  // namespace propfan::cuda
