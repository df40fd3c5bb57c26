// Winograd's transforms for 4x4 tiles in integers, at the points 0, 1, -1, 2, -2 and infinity.
// Highway includes this file once for each instruction set.
#if defined(PROPFAN_CPU_BYTE_WINOGRAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PROPFAN_CPU_BYTE_WINOGRAD_INL_H
#undef PROPFAN_CPU_BYTE_WINOGRAD_INL_H
#else
#define PROPFAN_CPU_BYTE_WINOGRAD_INL_H
#endif

#include "backends/cpu/simd/byte_epilogue-inl.h"
#include "backends/cpu/simd/separable-inl.h"

#if HWY_TARGET == HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {

using Halves = hn::Vec<hn::Repartition<std::int16_t, Floats>>;

/// It makes numbers at most 10 times larger.
HWY_INLINE void transform_line(const Halves* x, Halves* y) {
  const Halves even_1 = hn::Sub(x[4], hn::ShiftLeft<2>(x[2]));
  const Halves odd_1 = hn::Sub(x[3], hn::ShiftLeft<2>(x[1]));
  const Halves even_2 = hn::Sub(x[4], x[2]);
  const Halves odd_2 = hn::ShiftLeft<1>(hn::Sub(x[3], x[1]));
  y[0] = hn::Add(even_2, hn::ShiftLeft<2>(hn::Sub(x[0], x[2])));
  y[1] = hn::Add(even_1, odd_1);
  y[2] = hn::Sub(even_1, odd_1);
  y[3] = hn::Add(even_2, odd_2);
  y[4] = hn::Sub(even_2, odd_2);
  y[5] = hn::Sub(hn::Sub(x[5], x[3]), hn::Add(odd_2, odd_2));
}

/// Gives 24 times the results. The weights' last place lacks a factor of 4, so that they fit 16 bits.
HWY_INLINE void restore_line(const Words* x, Words* y) {
  const Words even_1 = hn::Add(x[1], x[2]);
  const Words odd_1 = hn::Sub(x[1], x[2]);
  const Words even_2 = hn::Add(x[3], x[4]);
  const Words odd_2 = hn::ShiftLeft<1>(hn::Sub(x[3], x[4]));
  y[0] = hn::Add(x[0], hn::Add(even_1, even_2));
  y[1] = hn::Add(odd_1, odd_2);
  y[2] = hn::Add(even_1, hn::ShiftLeft<2>(even_2));
  y[3] = hn::Add(odd_1, hn::ShiftLeft<2>(hn::Add(odd_2, x[5])));
}

inline void transform_tile(const std::int8_t* corner, Index channels, Index line_stride, std::uint8_t* to) {
  const hn::DFromV<Halves> halves;
  const hn::Rebind<std::int8_t, decltype(halves)> codes;
  for (Index at = 0; at < channels; at += 2 * lanes) {
    transform_axes<2, 6, 6, transform_line>(
        [&](Index y, Index x) PROPFAN_INLINED {
          return hn::PromoteTo(halves, hn::LoadU(codes, corner + (y * line_stride) + (x * channels) + at));
        },
        [&](Index y, Index x, Halves place) PROPFAN_INLINED {
          hn::StoreU(place, halves, reinterpret_cast<std::int16_t*>(to) + (((y * 6) + x) * channels) + at);
        });
  }
}

constexpr Index sums_stride = tile_rows * panel_width;  // between the places of a tile
constexpr Index pixels_stride = 4 * sums_stride;        // between its lines of results

/// The sums come 576 times too large, and wrapped. The inverse of 9 modulo 2^32 leaves 64 times the sum.
HWY_INLINE void restore_tile(const std::int32_t* from, Index columns, std::int32_t* to) {
  constexpr std::int32_t ninth = 954437177;
  for (Index at = 0; at < columns; at += lanes) {
    transform_axes<2, 6, 4, restore_line>(
        [&](Index y, Index x) PROPFAN_INLINED { return hn::Load(words, from + (((y * 6) + x) * sums_stride) + at); },
        [&](Index y, Index x, Words sum) PROPFAN_INLINED {
          hn::Store(hn::ShiftRight<6>(hn::Mul(sum, hn::Set(words, ninth))), words,
                    to + (y * pixels_stride) + (x * panel_width) + at);
        });
  }
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
