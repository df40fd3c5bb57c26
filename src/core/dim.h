// Symbolic integers: the sizes of tensors and the values of small integer tensors.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "propfan/tensor.h"

namespace propfan {

/// The value of each symbol, by its number.
using SymbolValues = std::span<const std::int64_t>;

/// A constant, or a polynomial over atoms in canonical form, so that `==` finds most expressions that are always
/// equal. `a != b` only means that they are not known to be equal. Immutable and cheap to copy.
class Dim {
 public:
  enum class Kind : std::uint8_t {
    constant,
    polynomial,
    // The rest are atoms.
    size,   // a symbol that is not negative
    value,  // a symbol of any sign
    floor_div,
    min,
    max,
    broadcast,  // the first operand that is not 1, else 1
    equal,      // 1 or 0
    less,
    select,
  };

  Dim() = default;
  Dim(std::int64_t constant) : constant_(constant) {}  // NOLINT(google-explicit-constructor): numbers are dimensions
  static Dim symbol(int number, bool may_be_negative = false);
  /// Reads what `to_string` writes. Throws ErrorCode::invalid_engine.
  static Dim parse(std::string_view text);

  [[nodiscard]] Kind kind() const;
  [[nodiscard]] bool is_constant() const { return !terms_; }
  [[nodiscard]] std::int64_t constant() const;
  [[nodiscard]] bool is_symbol() const { return kind() == Kind::size || kind() == Kind::value; }
  [[nodiscard]] int symbol_number() const;
  /// Of an atom.
  [[nodiscard]] const std::vector<Dim>& operands() const;

  /// Bounds that hold for all values of the symbols.
  [[nodiscard]] std::int64_t lower() const;
  [[nodiscard]] std::int64_t upper() const;
  /// A number that always divides this one; 0 for the constant 0.
  [[nodiscard]] std::int64_t known_divisor() const;

  [[nodiscard]] std::int64_t evaluate(SymbolValues values) const { return terms_ ? evaluate_terms(values) : constant_; }
  /// Replaces each atom, innermost first, by what `replace` returns for it, and simplifies.
  [[nodiscard]] Dim transform(const std::function<Dim(const Dim& atom)>& replace) const;
  /// Appends the numbers of the symbols that are not yet in `numbers`.
  void collect_symbols(std::vector<int>& numbers) const;
  [[nodiscard]] std::uint64_t hash() const;

  friend bool operator==(const Dim& a, const Dim& b);

  struct Terms;

 private:
  friend struct DimAccess;
  [[nodiscard]] std::int64_t evaluate_terms(SymbolValues values) const;

  std::int64_t constant_ = 0;
  std::shared_ptr<const Terms> terms_;
};

Dim operator+(const Dim& a, const Dim& b);
Dim operator-(const Dim& a, const Dim& b);
Dim operator-(const Dim& a);
Dim operator*(const Dim& a, const Dim& b);
/// Division by zero gives 0, or the quotient where the divisor cancels.
Dim floor_div(const Dim& a, const Dim& b);
Dim ceil_div(const Dim& a, const Dim& b);
Dim floor_mod(const Dim& a, const Dim& b);
Dim min(const Dim& a, const Dim& b);
Dim max(const Dim& a, const Dim& b);
/// The size that results from broadcasting, provided that the two can be broadcast.
Dim broadcast(const Dim& a, const Dim& b);

// Conditions are 1 or 0, so `a * b` is "and", `max(a, b)` is "or" and `1 - a` is "not".
Dim equal(const Dim& a, const Dim& b);
Dim less(const Dim& a, const Dim& b);
Dim less_equal(const Dim& a, const Dim& b);
Dim select(const Dim& condition, const Dim& a, const Dim& b);

std::string to_string(const Dim& dim);

using Dims = std::vector<Dim>;

Dim product(std::span<const Dim> dims);
/// Of a dense row-major tensor, in elements.
Dims dense_strides(const Dims& shape);
bool is_static(std::span<const Dim> dims);
Dims to_dims(std::span<const std::int64_t> numbers);
Shape evaluate(std::span<const Dim> dims, SymbolValues values);
/// "[s0, 3, 224]"
std::string to_string(const Dims& dims);

}  // namespace propfan
