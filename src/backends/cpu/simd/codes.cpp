// Loops over runs of bytes that need no arithmetic: tables and maxima.
#include <algorithm>

#define PROPFAN_WANTS_VNNI
#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/codes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<std::uint8_t> bytes;
constexpr Index step = hn::MaxLanes(bytes);

void look_up(const std::uint8_t* table, const std::uint8_t* from, std::uint8_t* to, Index count) {
  Index at = 0;
#if HWY_TARGET == HWY_AVX3_DL
  // One instruction looks up the low 7 bits in two vectors.
  const auto a = hn::LoadU(bytes, table), b = hn::LoadU(bytes, table + step);
  const auto c = hn::LoadU(bytes, table + 2 * step), d = hn::LoadU(bytes, table + 3 * step);
  for (; at + step <= count; at += step) {
    const auto x = hn::LoadU(bytes, from + at);
    const auto indices = hn::IndicesFromVec(bytes, hn::And(x, hn::Set(bytes, 127)));
    hn::StoreU(hn::IfThenElse(hn::TestBit(x, hn::Set(bytes, 128)), hn::TwoTablesLookupLanes(c, d, indices),
                              hn::TwoTablesLookupLanes(a, b, indices)),
               bytes, to + at);
  }
#endif
  for (; at + 8 <= count; at += 8) {
    PROPFAN_UNROLLED for (Index i = 0; i < 8; ++i) to[at + i] = table[from[at + i]];
  }
  for (; at < count; ++at) to[at] = table[from[at]];
}

void largest_bytes(std::span<const std::uint8_t* const> rows, Index columns, bool is_signed, std::uint8_t* to) {
  const auto flip = hn::Set(bytes, is_signed ? 128 : 0);
  for (Index at = 0; at < columns; at += step) {
    const Index count = std::min(step, columns - at);
    auto largest = hn::Zero(bytes);
    for (const std::uint8_t* row : rows) {
      const auto x = count == step ? hn::LoadU(bytes, row + at) : hn::LoadN(bytes, row + at, count);
      largest = hn::Max(largest, hn::Xor(x, flip));
    }
    hn::StoreN(hn::Xor(largest, flip), bytes, to + at, count);
  }
}

}  // namespace

void add_codes(Routines& routines) {
  routines.look_up = look_up;
  routines.largest_bytes = largest_bytes;
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void propfan::cpu::add_code_routines(InstructionSet set, Routines& routines) {
  const AddRoutines widest =
      (hwy::SupportedTargets() & HWY_AVX3_DL) != 0 ? HWY_CHOOSE_AVX3_DL(add_codes) : AddRoutines{};
  choose_compiled(set, &HWY_STATIC_DISPATCH(add_codes), HWY_CHOOSE_AVX2(add_codes), widest)(routines);
}
#endif
