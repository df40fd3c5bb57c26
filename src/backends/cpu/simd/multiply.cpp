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

/// Tiles of one size that lie below one another, or side by side.
struct Tiles {
  Index count;
  bool go_down;
  const float* const* rows;
  const std::uint64_t* outside;  // may be null
  const float* zeros;
  std::span<const Run> runs;
  const float* panel;
  const float* bias;  // may be null
  bool resumes;
  float* to;
  const float* residual;
  Index stride;
  Activation::Clamp clamp;
  std::uintptr_t upcoming;  // fetched into the second cache level, `upcoming_step` bytes for each step in depth
  std::uintptr_t upcoming_step;
};

/// Calls `visit(sum, address)` for each vector of a tile.
template <Index Rows, Index Vectors, class Float, class Visit>
HWY_INLINE void for_each_sum(Vector (&sums)[Rows][Vectors], Float* line, Index stride, const Visit& visit) {
  PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row, line += stride) {
    PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) visit(sums[row][v], line + (v * lanes));
  }
}

/// Fetches the tile below, which the rows that come next will write or add.
template <Index Rows, Index Vectors>
HWY_INLINE void prefetch_below(const float* corner, Index stride) {
  auto line = reinterpret_cast<std::uintptr_t>(corner);
  const auto step = static_cast<std::uintptr_t>(stride) * sizeof(float);
  line += Rows * step;
  PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row, line += step) {
    PROPFAN_UNROLLED for (Index at = 0; at < Vectors * lanes; at += line_floats) {
      __builtin_prefetch(reinterpret_cast<const void*>(line + (at * sizeof(float))));
    }
  }
}

/// Leaves `tiles` at the one that follows the last.
template <Index Rows, Index Vectors>
void multiply_tiles(Tiles& tiles) {
  for (Index left_over = tiles.count; left_over > 0; --left_over) {
    Vector sums[Rows][Vectors];
    if (tiles.resumes) {
      for_each_sum(sums, tiles.to, tiles.stride, [](Vector& sum, const float* at) PROPFAN_INLINED { sum = load(at); });
    } else if (tiles.bias != nullptr) {
      for_each_sum(sums, tiles.bias, 0, [](Vector& sum, const float* at) PROPFAN_INLINED { sum = load(at); });
    } else {
      for_each_sum(sums, tiles.to, 0, [](Vector& sum, const float* /*at*/) PROPFAN_INLINED { sum = splat(0); });
    }
    prefetch_below<Rows, Vectors>(tiles.to, tiles.stride);
    if (tiles.residual != nullptr) prefetch_below<Rows, Vectors>(tiles.residual, tiles.stride);

    const float* panel = tiles.panel;
    std::uintptr_t upcoming = tiles.upcoming;
    const std::uintptr_t upcoming_step = tiles.upcoming_step;
    const float* const* rows = tiles.rows;
    std::uint64_t outside = 0;
    if (tiles.outside != nullptr) {
      PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) outside |= tiles.outside[row];
    }
    for (const Run& run : tiles.runs) {
      const float* left[Rows];
      PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) left[row] = rows[row] + run.offset + run.length;
      if (((outside >> run.tap) & 1U) != 0) {
        PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
          left[row] = ((tiles.outside[row] >> run.tap) & 1U) != 0 ? tiles.zeros + run.length : left[row];
        }
      }
      Index k = -run.length;
      do {
        Vector right[Vectors];
        PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) right[v] = load(panel + (v * lanes));
        panel += Vectors * lanes;
        __builtin_prefetch(reinterpret_cast<const void*>(upcoming), 0, 2);
        upcoming += upcoming_step;
        PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
          const Vector factor = splat(left[row][k]);
          PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) sums[row][v] =
              hn::MulAdd(factor, right[v], sums[row][v]);
        }
      } while (++k != 0);
    }
    tiles.upcoming = upcoming;

    const Index step = tiles.go_down ? Rows * tiles.stride : Vectors * lanes;
    if (tiles.residual != nullptr) {
      for_each_sum(sums, std::exchange(tiles.residual, tiles.residual + step), tiles.stride,
                   [](Vector& sum, const float* at) PROPFAN_INLINED { sum = hn::Add(sum, load(at)); });
    }
    float* to = std::exchange(tiles.to, tiles.to + step);
    if (tiles.clamp == Activation::Clamp::none) {
      for_each_sum(sums, to, tiles.stride, [](Vector sum, float* at) PROPFAN_INLINED { store(sum, at); });
    } else {
      const Limits limits(tiles.clamp);
      for_each_sum(sums, to, tiles.stride,
                   [=](Vector sum, float* at) PROPFAN_INLINED { store(limits.clamp(sum), at); });
    }
    if (tiles.go_down) {
      tiles.rows += Rows;
      if (tiles.outside != nullptr) tiles.outside += Rows;
    } else {
      tiles.panel = panel;
      if (tiles.bias != nullptr) tiles.bias += Vectors * lanes;
    }
  }
}

template <std::size_t... I>
constexpr auto list_tiles(std::index_sequence<I...> /*indices*/) {
  return std::array{&multiply_tiles<(I % tile_rows) + 1, (I / tile_rows) + 1>...};
}

HWY_INLINE void multiply_whole(Tiles& tiles, Index rows, Index columns) {
  static constexpr auto functions = list_tiles(std::make_index_sequence<tile_rows * tile_vectors>());
  functions[((divide_up(columns, lanes) - 1) * tile_rows) + rows - 1](tiles);
}

/// The most tiles between two calls of an activation. Fewer would not pay for its latency.
constexpr Index batch_tiles = 4;

/// For columns that end inside a vector: the tiles go through a buffer. They lie below one another.
void multiply_ragged(Tiles& tiles, Index rows, Index columns) {
  HWY_ALIGN float buffer[batch_tiles * tile_rows * panel_width];
  HWY_ALIGN float bias[panel_width];
  const Tiles given = tiles;
  const auto for_each_place = [&](const auto& body) PROPFAN_INLINED {
    for_each_vector(columns, [&](Index at, Index count) PROPFAN_INLINED {
      for (Index row = 0; row < given.count * rows; ++row)
        body(buffer + (row * panel_width) + at, (row * given.stride) + at, count);
    });
  };
  if (given.resumes)
    for_each_place([&](float* sum, Index at, Index count) PROPFAN_INLINED { store(load(given.to + at, count), sum); });
  if (given.bias != nullptr) {
    for_each_vector(columns,
                    [&](Index at, Index count) PROPFAN_INLINED { store(load(given.bias + at, count), bias + at); });
    tiles.bias = bias;
  }
  tiles.to = buffer;
  tiles.stride = panel_width;
  tiles.residual = nullptr;
  tiles.clamp = Activation::Clamp::none;
  multiply_whole(tiles, rows, columns);
  const Limits limits(given.clamp);
  for_each_place([&](const float* from, Index at, Index count) PROPFAN_INLINED {
    const Vector sum = given.residual != nullptr ? hn::Add(load(from), load(given.residual + at, count)) : load(from);
    store(limits.clamp(sum), given.to + at, count);
  });
  tiles.stride = given.stride;
  tiles.clamp = given.clamp;
}

void multiply(const PanelProduct& product) {
  const Index stride = product.stride;
  const Destination& to = product.to;
  const Activation activation = product.finishes ? to.activation : Activation{};
  const float* residual = product.finishes ? to.residual : nullptr;
  const Index row_count = std::ssize(product.rows);
  const Index tiles_down = divide_up(row_count, tile_rows);
  // The last panel goes down by itself if it is narrow, or the only one.
  const Index panels_across = product.columns > panel_width ? product.columns / panel_width : 0;
  const Index last_columns = product.columns - (panels_across * panel_width);
  Index depth = 0;
  for (const Run& run : product.runs) depth += run.length;

  Tiles tiles{.zeros = product.zeros,
              .runs = product.runs,
              .resumes = product.resumes,
              .stride = stride,
              .clamp = activation.clamp};
  tiles.upcoming = reinterpret_cast<std::uintptr_t>(product.panel);
  if (!product.upcoming.empty() && depth > 0) {
    const Index steps = tiles_down * divide_up(product.columns, panel_width) * depth;
    tiles.upcoming = reinterpret_cast<std::uintptr_t>(product.upcoming.data());
    tiles.upcoming_step = std::min<Index>(divide_up(static_cast<Index>(product.upcoming.size_bytes()), steps), 64);
  }
  const auto start_at = [&](Index row, Index column, Index count, bool go_down) PROPFAN_INLINED {
    tiles.count = count;
    tiles.go_down = go_down;
    tiles.rows = &product.rows[row];
    tiles.outside = product.outside != nullptr ? product.outside + row : nullptr;
    tiles.panel = product.panel + (column * depth);
    tiles.bias = to.bias != nullptr ? to.bias + column : nullptr;
    tiles.to = to.data + (row * stride) + column;
    tiles.residual = residual != nullptr ? residual + (row * stride) + column : nullptr;
  };

  // Rows are shared out evenly, since a tile of one or two would leave the arithmetic units idle.
  const Index least_rows = row_count / tiles_down;
  const Index larger_tiles = row_count % tiles_down;
  const Index most_count = divide_up(batch_tiles, std::max<Index>(panels_across, 1));
  for (Index index = 0, row = 0; index < tiles_down;) {
    const Index rows = least_rows + (index < larger_tiles ? 1 : 0);
    const Index count = std::min(most_count, (index < larger_tiles ? larger_tiles : tiles_down) - index);
    for (Index tile = 0; panels_across > 0 && tile < count; ++tile) {
      start_at(row + (tile * rows), 0, panels_across, false);
      multiply_whole(tiles, rows, panel_width);
    }
    if (last_columns > 0) {
      start_at(row, panels_across * panel_width, count, true);
      last_columns % lanes == 0 ? multiply_whole(tiles, rows, last_columns)
                                : multiply_ragged(tiles, rows, last_columns);
    }
    if (activation.function != nullptr) {
      const Index lines = stride == product.columns ? 1 : count * rows;
      activation.function(to.data + (row * stride), lines, count * rows / lines * product.columns, stride);
    }
    index += count;
    row += count * rows;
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
