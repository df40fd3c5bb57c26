// A transform of a tile of vectors that works along one axis after the other.
// Highway includes this file once for each instruction set.
#if defined(PROPFAN_CPU_SEPARABLE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PROPFAN_CPU_SEPARABLE_INL_H
#undef PROPFAN_CPU_SEPARABLE_INL_H
#else
#define PROPFAN_CPU_SEPARABLE_INL_H
#endif

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {

/// Applies a transform from `In` to `Out` numbers along each axis; `read` and `write` take a row and a column.
template <int Axes, int In, int Out, auto Transform, class Read, class Write>
HWY_INLINE void transform_axes(const Read& read, const Write& write) {
  using Number = decltype(read(0, 0));
  constexpr int rows = Axes == 2 ? In : 1;
  Number half[rows][Out];
  Number line[In];
  PROPFAN_UNROLLED for (int row = 0; row < rows; ++row) {
    PROPFAN_UNROLLED for (int column = 0; column < In; ++column) line[column] = read(row, column);
    Transform(line, half[row]);
  }
  PROPFAN_UNROLLED for (int column = 0; column < Out; ++column) {
    if constexpr (Axes == 1) {
      write(0, column, half[0][column]);
    } else {
      Number result[Out];
      PROPFAN_UNROLLED for (int row = 0; row < In; ++row) line[row] = half[row][column];
      Transform(line, result);
      PROPFAN_UNROLLED for (int row = 0; row < Out; ++row) write(row, column, result[row]);
    }
  }
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
