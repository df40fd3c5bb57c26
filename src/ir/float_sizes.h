// Formulas for sizes that a model computes in floating point, as PyTorch's tracer writes `math.ceil(height / 2)`.
#pragma once

#include "ir/graph.h"

namespace propfan::ir {

struct Formula {
  Dim value;
  Dim is_exact;  // a condition; where it is false, rounding may give another value
};

/// For each element of a small integer tensor, its formula if it is made of sizes and constants alone.
std::vector<std::optional<Formula>> trace_formulas(Expr x);

/// Formulas are exact while all their numbers stay below this. Three roundings to float32 then move a quotient by less
/// than its distance from the next whole number.
constexpr std::int64_t exact_in_float32 = 1 << 22;

// From known_values.cpp.

/// Whether it is a tensor of fixed shape that is small enough to follow element by element.
bool has_few_elements(const Type& type);
/// A scalar operation with a result of an integer type, if Dims can express it.
std::optional<Dim> apply_to_dims(Scalar op, DataType type, const Dims& operands);
/// The elements of a node's result, given those of its operands, if it only moves them or gathers by known indices.
std::optional<Dims> move_values(const Node& node, std::vector<Dims> operands);

}  // namespace propfan::ir
