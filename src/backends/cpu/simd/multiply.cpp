// The matrix kernel, which keeps a tile of the result in registers, and the packing of its right operand.
#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/multiply.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

/// Three quarters of the registers hold sums.
constexpr Index tile_vectors = HWY_TARGET <= HWY_AVX3 || !HWY_ARCH_X86 ? 4 : 2;
constexpr Index panel_width = tile_vectors * lanes;
constexpr Index line_floats = 16;

struct Tile {
  const float* const* rows;
  std::span<const Run> runs;
  const float* panel;
  const float* start;  // the first terms of the sums
  Index start_stride;
  float* to;
  const float* residual;
  Index stride;
  Activation::Clamp clamp;
  std::uintptr_t upcoming;  // fetched into the second cache level, `upcoming_step` bytes for each step in depth
  std::uintptr_t upcoming_step;
};

template <Index Rows, Index Vectors>
void multiply_tile(const Tile& tile) {
  Vector sums[Rows][Vectors];
  PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
    PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) {
      sums[row][v] = load(tile.start + row * tile.start_stride + v * lanes);
    }
  }
  const float* panel = tile.panel;
  std::uintptr_t upcoming = tile.upcoming;
  const std::uintptr_t upcoming_step = tile.upcoming_step;
  for (const Run& run : tile.runs) {
    const float* left[Rows];
    PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) left[row] = tile.rows[row] + run.offset + run.length;
    Index k = -run.length;
    do {
      Vector right[Vectors];
      PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) right[v] = load(panel + v * lanes);
      panel += Vectors * lanes;
      __builtin_prefetch(reinterpret_cast<const void*>(upcoming), 0, 2);
      upcoming += upcoming_step;
      PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
        const Vector factor = splat(left[row][k]);
        PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) sums[row][v] = hn::MulAdd(factor, right[v], sums[row][v]);
      }
    } while (++k != 0);
  }
  const Index stride = tile.stride;
  if (const float* residual = tile.residual) {
    PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
      PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) {
        sums[row][v] = hn::Add(sums[row][v], load(residual + row * stride + v * lanes));
      }
    }
  }
  float* to = tile.to;
  const float low = tile.clamp == Activation::Clamp::none ? -__builtin_inff() : 0;
  const float high = tile.clamp == Activation::Clamp::relu6 ? 6 : __builtin_inff();
  PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
    PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) {
      store(at_most(at_least(sums[row][v], low), high), to + row * stride + v * lanes);
    }
  }
}

using TileFunction = void (*)(const Tile&);

template <std::size_t... I>
constexpr std::array<TileFunction, sizeof...(I)> list_tiles(std::index_sequence<I...> /*indices*/) {
  return {&multiply_tile<I % tile_rows + 1, I / tile_rows + 1>...};
}
constexpr auto tile_functions = list_tiles(std::make_index_sequence<tile_rows * tile_vectors>());

HWY_INLINE void prefetch_rows(const float* data, Index rows, Index columns, Index stride) {
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; column += line_floats) __builtin_prefetch(data + row * stride + column);
  }
}

/// For columns that end inside a vector: the tile goes through a buffer.
void multiply_ragged(TileFunction function, Tile tile, Index rows, Index columns) {
  HWY_ALIGN float buffer[tile_rows * panel_width];
  const Tile whole = tile;
  if (tile.start_stride != 0) {
    for (Index row = 0; row < rows; ++row) {
      for_each_vector(columns, [&](Index at, Index count) HWY_ATTR {
        store(load(whole.start + row * whole.stride + at, count), buffer + row * panel_width + at);
      });
    }
    tile.start = buffer;
    tile.start_stride = panel_width;
  }
  tile.to = buffer;
  tile.stride = panel_width;
  tile.residual = nullptr;
  tile.clamp = Activation::Clamp::none;
  function(tile);
  for (Index row = 0; row < rows; ++row) {
    for_each_vector(columns, [&](Index at, Index count) HWY_ATTR {
      Vector sum = load(buffer + row * panel_width + at);
      if (whole.residual != nullptr) sum = hn::Add(sum, load(whole.residual + row * whole.stride + at, count));
      store(clamped(sum, whole.clamp), whole.to + row * whole.stride + at, count);
    });
  }
}

void multiply(const PanelProduct& product) {
  const Index columns = product.columns;
  const Index stride = product.stride;
  const Destination& to = product.to;
  HWY_ALIGN float bias[panel_width];
  for_each_vector(columns, [&](Index at, Index count) HWY_ATTR {
    store(to.bias != nullptr ? load(to.bias + at, count) : splat(0), bias + at);
  });

  const auto row_count = static_cast<Index>(product.rows.size());
  const Index tiles = divide_up(row_count, tile_rows);
  Index depth = 0;
  for (const Run& run : product.runs) depth += run.length;

  Tile tile{.runs = product.runs, .panel = product.panel, .start = bias, .start_stride = 0, .stride = stride};
  if (product.finishes) tile.clamp = to.activation.clamp;
  tile.upcoming = reinterpret_cast<std::uintptr_t>(product.panel);
  if (!product.upcoming.empty() && depth > 0) {
    tile.upcoming = reinterpret_cast<std::uintptr_t>(product.upcoming.data());
    tile.upcoming_step =
        std::min<Index>(divide_up(static_cast<Index>(product.upcoming.size_bytes()), tiles * depth), 64);
  }
  const TileFunction* functions = &tile_functions[(divide_up(columns, lanes) - 1) * tile_rows];

  // Rows are shared out evenly, since a tile of one or two would leave the arithmetic units idle.
  const Index least_rows = row_count / tiles;
  const Index larger_tiles = row_count % tiles;
  for (Index index = 0, row = 0; index < tiles; ++index) {
    const Index rows = least_rows + (index < larger_tiles ? 1 : 0);
    tile.rows = &product.rows[row];
    tile.to = to.data + row * stride;
    if (product.resumes) {
      tile.start = tile.to;
      tile.start_stride = stride;
    } else {
      prefetch_rows(tile.to, rows, columns, stride);
    }
    if (product.finishes && to.residual != nullptr) {
      tile.residual = to.residual + row * stride;
      prefetch_rows(tile.residual, rows, columns, stride);
    }
    columns % lanes == 0 ? functions[rows - 1](tile) : multiply_ragged(functions[rows - 1], tile, rows, columns);
    if (product.finishes && to.activation.function != nullptr) to.activation.function(tile.to, rows, columns, stride);
    tile.upcoming += tile.upcoming_step * depth;
    row += rows;
  }
}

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

void add_multiply(Routines& routines) {
  routines.lanes = lanes;
  routines.panel_width = panel_width;
  routines.multiply = multiply;
  routines.pack_panel = pack_panel;
  routines.transpose = transpose;
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void propfan::cpu::add_multiply_routines(InstructionSet set, Routines& routines) {
  PROPFAN_FOR_SET(set, add_multiply)(routines);
}
#endif
