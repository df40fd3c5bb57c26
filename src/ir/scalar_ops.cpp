// The table of scalar operations.
#include "ir/scalar_ops.h"

#include <array>

#include "core/types.h"

namespace propfan::ir {
namespace {

enum class Domain : std::uint8_t { floats, integers, booleans, numbers, bits, ordered, anything };

struct Entry {
  const char* name;
  int operands;
  Domain domain;
  bool boolean;
};

#define PROPFAN_ENTRY(name, operands, domain, boolean) Entry{#name, operands, Domain::domain, boolean},
// clang-format off
constexpr std::array table = {
    PROPFAN_SCALAR_OPS(PROPFAN_ENTRY)
    PROPFAN_ENTRY(select, 3, anything, false)
    PROPFAN_ENTRY(cast, 1, anything, false)
    PROPFAN_ENTRY(bitcast, 1, ordered, false)
    PROPFAN_ENTRY(check_index, 2, integers, false)
};
// clang-format on
#undef PROPFAN_ENTRY

const Entry& entry(Scalar op) { return table.at(static_cast<std::size_t>(op)); }

}  // namespace

const char* to_string(Scalar op) { return entry(op).name; }

std::optional<Scalar> find_scalar(std::string_view name) {
  for (std::size_t i = 0; i < table.size(); ++i) {
    if (name == table[i].name) return static_cast<Scalar>(i);
  }
  return std::nullopt;
}

int operand_count(Scalar op) { return entry(op).operands; }
bool gives_boolean(Scalar op) { return entry(op).boolean; }

bool accepts(Scalar op, DataType type) {
  const bool boolean = type == DataType::boolean;
  switch (entry(op).domain) {
    case Domain::floats:
      return is_float(type);
    case Domain::integers:
      return is_integer(type);
    case Domain::booleans:
      return boolean;
    case Domain::numbers:
      return is_float(type) || is_integer(type);
    case Domain::bits:
      return is_integer(type) || boolean;
    case Domain::ordered:
      return is_float(type) || is_integer(type) || boolean;
    case Domain::anything:
      break;
  }
  return type != DataType::undefined;
}

bool is_commutative(Scalar op) {
  using enum Scalar;
  return op == add || op == mul || op == min || op == max || op == bit_and || op == bit_or || op == bit_xor ||
         op == equal;
}

}  // namespace propfan::ir
