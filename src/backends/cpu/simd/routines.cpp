// Chooses the instruction set.
#include "backends/cpu/simd/routines.h"

#include <hwy/targets.h>

#if HWY_ARCH_X86
#include <cpuid.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "backends/cpu/simd/weight_codes.h"
#include "core/error.h"

namespace propfan::cpu {
namespace {

constexpr std::array<const char*, 4> names = {"baseline", "avx2", "avxvnni", "avx512"};

/// The products of bytes on AVX2's registers. Not every processor with AVX-512 has them.
bool has_avx_vnni() {
#if HWY_ARCH_X86
  std::array<unsigned, 4> registers{};
  auto& [a, b, c, d] = registers;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a & bit_AVXVNNI) != 0;
#else
  return false;
#endif
}

InstructionSet best_supported() {
  const std::int64_t targets = hwy::SupportedTargets();
  if ((targets & HWY_AVX3) != 0) return InstructionSet::avx512;
  return (targets & HWY_AVX2) != 0 ? InstructionSet::avxvnni : InstructionSet::baseline;
}

InstructionSet best_allowed() {
  const char* wanted = std::getenv("PROPFAN_CPU_ISA");
  if (wanted == nullptr || *wanted == '\0') return InstructionSet::avx512;
  const auto* found = std::find(names.begin(), names.end(), std::string_view(wanted));
  if (found == names.end()) {
    fail(ErrorCode::invalid_argument,
         "PROPFAN_CPU_ISA is '{}'; set it to baseline, avx2, avxvnni or avx512, or unset it", wanted);
  }
  return static_cast<InstructionSet>(found - names.begin());
}

}  // namespace

const Routines& choose_routines() {
  static const InstructionSet supported = best_supported();
  static const auto tables = [] {
    std::array<Routines, names.size()> all{};
    for (std::size_t index = 0; index <= static_cast<std::size_t>(supported); ++index) {
      auto set = static_cast<InstructionSet>(index);
      if (set == InstructionSet::avxvnni && !has_avx_vnni()) set = InstructionSet::avx2;
      all[index].name = names[static_cast<std::size_t>(set)];
      add_multiply_routines(set, all[index]);
      add_transpose_routines(set, all[index]);
      add_dot_routines(set, all[index]);
      add_code_routines(set, all[index]);
      add_convolve_routines(set, all[index]);
      add_function_routines(set, all[index]);
      add_integer_routines(set, all[index]);
      add_axis_routines(set, all[index]);
      add_gather_routines(set, all[index]);
      add_vector_routines(set, all[index]);
    }
    return all;
  }();
  return tables[static_cast<std::size_t>(std::min(supported, best_allowed()))];
}

WeightCodeRoutines weight_code_routines(const Routines& simd) {
  return weight_code_routines(static_cast<InstructionSet>(std::ranges::find(names, simd.name) - names.begin()));
}

}  // namespace propfan::cpu
