// The sums from which a mean and a variance follow.
#pragma once

#include "backends/cpu/simd/routines.h"

namespace propfan::cpu {

/// For each column: a number, the sum of the differences from it, and that of their squares.
struct PowerSums {
  double* origins;
  double* firsts;
  double* seconds;
};

/// So many rows are summed as floats.
constexpr Index power_rows = 32;

/// Adds dense rows.
using AddPowers = void (*)(const float* x, Index rows, Index columns, const PowerSums& sums);
AddPowers choose_add_powers(Index lanes);

}  // namespace propfan::cpu
