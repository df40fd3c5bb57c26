// The operations that a Map node can apply. Their formulas are in scalar_math.h.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ir/scalar_math.h"
#include "propfan/data_type.h"

namespace propfan::ir {

enum class Scalar : std::uint8_t {
#define PROPFAN_ENUMERATOR(name, operands, domain, boolean) name,
  PROPFAN_SCALAR_OPS(PROPFAN_ENUMERATOR)
#undef PROPFAN_ENUMERATOR
  // These mix types or report errors, so each back end spells them itself.
  select,       // (boolean, a, b)
  cast,         // attributes "type" and "saturate"; as `convert` in core/types.h, and to and from strings
  bitcast,      // attribute "type", as wide as the operand
  check_index,  // (index, size), both int64: adds size to a negative index; outside [0, size) it is an error
};

const char* to_string(Scalar op);
std::optional<Scalar> find_scalar(std::string_view name);
int operand_count(Scalar op);
bool accepts(Scalar op, DataType type);
bool gives_boolean(Scalar op);
bool is_commutative(Scalar op);

}  // namespace propfan::ir
