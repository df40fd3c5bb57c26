// The loop for each element-wise operation and type.
#pragma once

#include <optional>

#include "backends/cpu/simd/routines.h"
#include "ir/graph.h"

namespace propfan::cpu {

/// The type in which a region computes on values of `type`: float32, int64 or boolean; undefined for rare types.
DataType working_type(DataType type);

/// For operands of a working type; null if there is none. Not for casts and check_index.
MapFunction find_map(const Routines& simd, ir::Scalar op, DataType type);

/// Null if the cast has no vectorised loop.
MapFunction find_cast(const Routines& simd, DataType from, DataType to);

/// Whether a region can compute this Map.
bool can_map(const Routines& simd, const ir::Node& node);

/// Several Maps that one loop computes.
struct Chain {
  ir::Expr source;  // bytes or float32
  MapFunction function;
  std::array<float, 8> numbers;
  ir::Exprs operands = {};  // bytes or float32; the numbers follow, if there is room
};

/// If `x` ends a quantisation or a dequantisation with one scale, a quantisation with any, or a sum between those.
std::optional<Chain> find_chain(const Routines& simd, ir::Expr x);

}  // namespace propfan::cpu
