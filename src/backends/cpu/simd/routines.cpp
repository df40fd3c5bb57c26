// Chooses the instruction set.
#include "backends/cpu/simd/routines.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "core/error.h"

namespace propfan::cpu {
namespace {

constexpr std::array<const char*, 3> names = {"baseline", "avx2", "avx512"};

InstructionSet best_supported() {
  const std::int64_t targets = hwy::SupportedTargets();
  if ((targets & HWY_AVX3) != 0) return InstructionSet::avx512;
  return (targets & HWY_AVX2) != 0 ? InstructionSet::avx2 : InstructionSet::baseline;
}

InstructionSet best_allowed() {
  const char* wanted = std::getenv("PROPFAN_CPU_ISA");
  if (wanted == nullptr || *wanted == '\0') return InstructionSet::avx512;
  const auto* found = std::find(names.begin(), names.end(), std::string_view(wanted));
  if (found == names.end()) {
    fail(ErrorCode::invalid_argument, "PROPFAN_CPU_ISA is '{}'; set it to baseline, avx2 or avx512, or unset it",
         wanted);
  }
  return static_cast<InstructionSet>(found - names.begin());
}

}  // namespace

const Routines& choose_routines() {
  static const InstructionSet supported = best_supported();
  static const auto tables = [] {
    std::array<Routines, names.size()> all{};
    for (std::size_t index = 0; index <= static_cast<std::size_t>(supported); ++index) {
      const auto set = static_cast<InstructionSet>(index);
      all[index].name = names[index];
      add_multiply_routines(set, all[index]);
      add_dot_routines(set, all[index]);
      add_convolve_routines(set, all[index]);
      add_vector_routines(set, all[index]);
    }
    return all;
  }();
  return tables[static_cast<std::size_t>(std::min(supported, best_allowed()))];
}

}  // namespace propfan::cpu
