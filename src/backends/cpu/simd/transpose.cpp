// Transposes of floats, and the packing of the matrix kernel's right operand.
#include <algorithm>
#include <cstring>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/transpose.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE void transpose_4x4(const float* from, Index from_stride, float* to, Index to_stride) {
  const hn::FixedTag<float, 4> four;
  const auto a = hn::LoadU(four, from);
  const auto b = hn::LoadU(four, from + from_stride);
  const auto c = hn::LoadU(four, from + 2 * from_stride);
  const auto d = hn::LoadU(four, from + 3 * from_stride);
  const auto ac_low = hn::InterleaveLower(four, a, c);
  const auto ac_high = hn::InterleaveUpper(four, a, c);
  const auto bd_low = hn::InterleaveLower(four, b, d);
  const auto bd_high = hn::InterleaveUpper(four, b, d);
  hn::StoreU(hn::InterleaveLower(four, ac_low, bd_low), four, to);
  hn::StoreU(hn::InterleaveUpper(four, ac_low, bd_low), four, to + to_stride);
  hn::StoreU(hn::InterleaveLower(four, ac_high, bd_high), four, to + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(four, ac_high, bd_high), four, to + 3 * to_stride);
}

/// Up to a square of whole vectors. Shuffling the two halves together as often as a lane's number has bits does it.
HWY_INLINE void transpose_square(const float* from, Index from_stride, float* to, Index to_stride, Index rows,
                                 Index columns) {
  Vector lines[lanes];
  PROPFAN_UNROLLED for (Index row = 0; row < lanes; ++row) {
    lines[row] = load(from + std::min(row, rows - 1) * from_stride, columns);
  }
  PROPFAN_UNROLLED for (Index round = 1; round < lanes; round *= 2) {
    Vector next[lanes];
    PROPFAN_UNROLLED for (Index row = 0; row < lanes / 2; ++row) {
      next[2 * row] = hn::InterleaveWholeLower(floats, lines[row], lines[row + lanes / 2]);
      next[2 * row + 1] = hn::InterleaveWholeUpper(floats, lines[row], lines[row + lanes / 2]);
    }
    PROPFAN_UNROLLED for (Index row = 0; row < lanes; ++row) lines[row] = next[row];
  }
  PROPFAN_UNROLLED for (Index column = 0; column < lanes; ++column) {
    if (column < columns) store(lines[column], to + column * to_stride, rows);
  }
}

void transpose(const float* from, Index from_stride, float* to, Index to_stride, Index rows, Index columns) {
  // The colours of an image, on their way to the last axis or back.
  for (; rows == 3 && to_stride == 3 && columns >= lanes; columns -= lanes, from += lanes, to += 3 * lanes) {
    hn::StoreInterleaved3(load(from), load(from + from_stride), load(from + 2 * from_stride), floats, to);
  }
  for (; columns == 3 && from_stride == 3 && rows >= lanes; rows -= lanes, from += 3 * lanes, to += lanes) {
    Vector red, green, blue;
    hn::LoadInterleaved3(floats, from, red, green, blue);
    store(red, to);
    store(green, to + to_stride);
    store(blue, to + 2 * to_stride);
  }
  // Only AVX-512 has such a shuffle as one instruction.
  if (HWY_TARGET <= HWY_AVX3 && std::min(rows, lanes) * std::min(columns, lanes) >= 3 * lanes) {
    for (Index row = 0; row < rows; row += lanes) {
      for (Index column = 0; column < columns; column += lanes) {
        const float* source = from + row * from_stride + column;
        float* target = to + column * to_stride + row;
        row + lanes <= rows&& column + lanes <= columns
            ? transpose_square(source, from_stride, target, to_stride, lanes, lanes)
            : transpose_square(source, from_stride, target, to_stride, std::min(lanes, rows - row),
                               std::min(lanes, columns - column));
      }
    }
    return;
  }
  const Index whole_rows = rows / 4 * 4;
  const Index whole_columns = columns / 4 * 4;
  for (Index band = 0; band < whole_rows; band += line_floats) {
    for (Index column = 0; column < whole_columns; column += 4) {
      for (Index row = band; row < std::min(band + line_floats, whole_rows); row += 4) {
        transpose_4x4(from + row * from_stride + column, from_stride, to + column * to_stride + row, to_stride);
      }
    }
  }
  const auto move = [&](Index row, Index column) HWY_ATTR {
    std::memcpy(to + column * to_stride + row, from + row * from_stride + column, sizeof(float));
  };
  for (Index row = whole_rows; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) move(row, column);
  }
  for (Index column = whole_columns; column < columns; ++column) {
    for (Index row = 0; row < whole_rows; ++row) move(row, column);
  }
}

void pack_panel(const float* from, Index depth_stride, Index column_stride, Index depth, Index columns, float* to) {
  const Index width = round_up(columns, lanes);
  if (column_stride == 1) {
    for (Index k = 0; k < depth; ++k) {
      for_each_vector(columns, [&](Index at, Index count)
                                   HWY_ATTR { store(load(from + k * depth_stride + at, count), to + k * width + at); });
    }
    return;
  }
  if (width != columns) {
    for (Index k = 1; k <= depth; ++k) store(splat(0), to + k * width - lanes);
  }
  if (depth_stride == 1) return transpose(from, column_stride, to, width, columns, depth);
  for (Index k = 0; k < depth; ++k) {
    for (Index column = 0; column < columns; ++column) {
      to[k * width + column] = from[k * depth_stride + column * column_stride];
    }
  }
}

}  // namespace

void add_transpose(Routines& routines) {
  routines.pack_panel = pack_panel;
  routines.transpose = transpose;
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void propfan::cpu::add_transpose_routines(InstructionSet set, Routines& routines) {
  PROPFAN_FOR_SET(set, add_transpose)(routines);
}
#endif
