// Limits Highway to AVX-512, AVX2 and the baseline. Include it before any of Highway's headers.
#pragma once

// Only the kernel for bytes gains from VNNI. With AVX-512 and no VNNI, floats are as fast as it would be.
#ifdef PROPFAN_WANTS_VNNI
#define PROPFAN_UNWANTED HWY_AVX3
#else
#define PROPFAN_UNWANTED HWY_AVX3_DL
#endif
#define HWY_DISABLED_TARGETS \
  (HWY_AVX10_2 | HWY_AVX3_SPR | HWY_AVX3_ZEN4 | PROPFAN_UNWANTED | HWY_SSE4 | HWY_SSSE3 | HWY_ALL_SVE | HWY_NEON_BF16)

#include <type_traits>

#include "backends/cpu/simd/routines.h"

namespace propfan::cpu {

using AddRoutines = void (*)(Routines&);

/// A set that was not compiled is null.
template <class Function>
Function choose_compiled(InstructionSet set, Function baseline, std::type_identity_t<Function> avx2,
                         std::type_identity_t<Function> avx512) {
  if (set == InstructionSet::avx512 && avx512 != nullptr) return avx512;
  return set != InstructionSet::baseline && avx2 != nullptr ? avx2 : baseline;
}

inline InstructionSet set_with_lanes(Index lanes) {
  return lanes == 16 ? InstructionSet::avx512 : lanes == 8 ? InstructionSet::avx2 : InstructionSet::baseline;
}

}  // namespace propfan::cpu

/// The version of a function for an instruction set.
#define PROPFAN_FOR_SET(set, function) \
  choose_compiled(set, &HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), HWY_CHOOSE_AVX3(function))

/// The version for vectors of that many floats.
#define PROPFAN_FOR_LANES(lanes, function) PROPFAN_FOR_SET(set_with_lanes(lanes), function)

/// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define PROPFAN_UNROLLED _Pragma("GCC unroll 32")
/// For lambdas, which take neither their instruction set nor their inlining from the function around them.
#define PROPFAN_INLINED HWY_ATTR __attribute__((always_inline))
