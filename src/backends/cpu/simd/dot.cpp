// The matrix kernel for bytes. Neighbours in depth make a 32-bit word, so it has the shape of the one for floats.
// VNNI takes four to a word, unsigned on the left. AVX2's product of bytes can saturate if two neighbours on the left
// add up to more than 256, so there they are widened first, or cut off at that sum with the few excesses multiplied
// afterwards, or the weights are made safe (see ByteWeights).
#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#define PROPFAN_WANTS_VNNI
#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/dot.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/byte_epilogue-inl.h"
#include "backends/cpu/simd/byte_winograd-inl.h"

#if HWY_TARGET == HWY_AVX3_DL || HWY_TARGET == HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

/// What multiplies a word by a word.
enum class Dot : std::uint8_t { vnni, saturating, halves };

constexpr hn::Repartition<std::uint8_t, Floats> unsigned_bytes;
constexpr hn::Repartition<std::int8_t, Floats> signed_bytes;
constexpr hn::Repartition<std::int16_t, Floats> halves;

HWY_INLINE Words load_words(const std::int8_t* from) { return hn::BitCast(words, hn::LoadU(signed_bytes, from)); }

/// `right` is a vector of weights.
template <Dot Kind>
HWY_INLINE Words add_products(Words sum, Words left, const std::int8_t* right) {
#if HWY_TARGET == HWY_AVX2
  // Highway has no target for AVX-VNNI. For the others, GCC would spill a sum, and copy all others in each step. A tile
  // has no registers for both the weights and the ones, and it is faster with the weights in memory.
  [[maybe_unused]] __m256i part;
  if constexpr (Kind == Dot::vnni) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(left.raw), "x"(load_words(right).raw));
  } else if constexpr (Kind == Dot::saturating) {
    asm volatile("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
                 : "+x"(sum.raw), "=&x"(part)
                 : "x"(left.raw), "m"(*reinterpret_cast<const __m256i_u*>(right)), "x"(hn::Set(halves, 1).raw));
  } else {
    asm volatile("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0"
                 : "+x"(sum.raw), "=&x"(part)
                 : "x"(left.raw), "x"(load_words(right).raw));
  }
  return sum;
#else
  if constexpr (Kind == Dot::halves) return Words{_mm512_dpwssd_epi32(sum.raw, left.raw, load_words(right).raw)};
  return hn::SumOfMulQuadAccumulate(words, hn::BitCast(unsigned_bytes, left), hn::LoadU(signed_bytes, right), sum);
#endif
}

template <Dot Kind, Index Rows, Index Vectors>
void sum_tile(const std::uint8_t* const* rows, const BytePanelProduct& product, std::uintptr_t& upcoming,
              std::uintptr_t upcoming_step, std::int32_t* to) {
  Words sums[Rows][Vectors];
  PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
    PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) sums[row][v] = hn::Zero(words);
  }
  const std::int8_t* panel = product.panel + 4 * Vectors * lanes;
  std::uintptr_t ahead = upcoming;
  for (const Run& run : product.runs) {
    const std::uint8_t* left[Rows];
    PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) left[row] = rows[row] + run.offset + run.length;
    Index k = -run.length;
    do {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += upcoming_step;
      PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
        std::int32_t word = 0;
        std::memcpy(&word, left[row] + k, sizeof(word));
        const Words factor = hn::Set(words, word);
        PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) {
          sums[row][v] = add_products<Kind>(sums[row][v], factor, panel + (4 * v * lanes));
        }
      }
      panel += 4 * Vectors * lanes;
    } while ((k += 4) != 0);
  }
  upcoming = ahead;
  PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
    PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v)
        hn::Store(sums[row][v], words, to + row * panel_width + v * lanes);
  }
}

template <Dot Kind, std::size_t... I>
constexpr auto list_tiles(std::index_sequence<I...> /*indices*/) {
  return std::array{&sum_tile<Kind, (I % 3 + 1) * 2, I / 3 + 1>...};
}

/// For an even number of rows; the caller repeats one where it has too few.
template <Dot Kind>
auto tile_function(Index rows, Index columns) {
  static constexpr auto functions = list_tiles<Kind>(std::make_index_sequence<3 * tile_vectors>());
  return functions[(divide_up(columns, lanes) - 1) * 3 + (std::min(rows, tile_rows) - 1) / 2];
}

template <class Left, class Code>
void convert_left(const Code* from, Left* to, Index count) {
  const hn::Repartition<Left, Floats> operands;
  const hn::Rebind<Code, decltype(operands)> codes;
  constexpr Index step = hn::MaxLanes(operands);
  constexpr int shift = sizeof(Left) == 1 && std::is_signed_v<Code> ? 128 : 0;
  Index at = 0;
  for (; at + step <= count; at += step) {
    const auto x = hn::LoadU(codes, from + at);
    if constexpr (sizeof(Left) == 1) {
      hn::StoreU(hn::Add(hn::BitCast(operands, x), hn::Set(operands, shift)), operands, to + at);
    } else {
      hn::StoreU(hn::PromoteTo(operands, x), operands, to + at);
    }
  }
  for (; at < count; ++at) to[at] = static_cast<Left>(from[at] + shift);
}

template <class Left>
void prepare_left(const void* from, bool is_signed, std::uint8_t* to, Index count) {
  auto* left = reinterpret_cast<Left*>(to);
  is_signed ? convert_left(static_cast<const std::int8_t*>(from), left, count)
            : convert_left(static_cast<const std::uint8_t*>(from), left, count);
}

void sum_rows(std::span<const std::uint8_t* const> rows, std::span<const Run> runs, std::int32_t* to) {
  for (const std::uint8_t* row : rows) {
    Words parts = hn::Zero(words);
    for (const Run& run : runs) {
      for_each_vector(run.length / 4, [&](Index at, Index count) PROPFAN_INLINED {
        const auto codes = hn::BitCast(unsigned_bytes, load_some(words, row + run.offset, at, count));
        parts = hn::Add(parts, hn::BitCast(words, hn::SumsOf8(codes)));
      });
    }
    *to++ = hn::ReduceSum(words, parts);
  }
}

/// Subtracts the sum of each row times the zero point of each column.
void take_off_weight_zeros(const BytePanelProduct& product, Index first, Index rows, std::int32_t* sums) {
  for_each_vector(product.columns, [&](Index at, Index count) PROPFAN_INLINED {
    const Words zeros = load_some(words, product.weight_zeros, at, count);
    for (Index row = 0; row < rows; ++row) {
      std::int32_t* sum = sums + (row * panel_width) + at;
      hn::Store(hn::NegMulAdd(hn::Set(words, product.row_sums[first + row]), zeros, hn::Load(words, sum)), words, sum);
    }
  });
}

void multiply_depthwise(const BytePanelProduct& product) {
  const Index width = round_up(product.columns, lanes);
  const auto finish = choose_finish(product.epilogue);
  const auto row_count = static_cast<Index>(product.rows.size());
  const hn::Rebind<std::uint8_t, Floats> codes;
  HWY_ALIGN std::int32_t tiles[finish_rows * panel_width];
  for (Index first = 0; first < row_count; first += tile_rows) {
    const Index waiting = first % finish_rows;
    const std::uint8_t* rows[tile_rows];
    PROPFAN_UNROLLED for (Index row = 0; row < tile_rows; ++row) {
      rows[row] = product.rows[std::min(first + row, row_count - 1)];
    }
    for (Index at = 0; at < width; at += lanes) {
      Words sums[tile_rows];
      PROPFAN_UNROLLED for (Words& sum : sums) sum = hn::Zero(words);
      const std::int8_t* weights = product.panel + 4 * at;
      for (const Run& tap : product.runs) {
        weights += 4 * width;
        PROPFAN_UNROLLED for (Index row = 0; row < tile_rows; ++row) {
          const Words left = hn::PromoteTo(words, hn::LoadU(codes, rows[row] + tap.offset + at));
          sums[row] = add_products<Dot::halves>(sums[row], left, weights);
        }
      }
      PROPFAN_UNROLLED for (Index row = 0; row < tile_rows; ++row) {
        hn::Store(sums[row], words, tiles + ((waiting + row) * panel_width) + at);
      }
    }
    const Index end = std::min(first + tile_rows, row_count);
    if (end == row_count || end % finish_rows == 0) finish(product, tiles, first - waiting, end - first + waiting);
  }
}

template <Dot Kind>
void multiply_bytes(const BytePanelProduct& product) {
  const Index width = round_up(product.columns, lanes);
  auto excess = product.excesses.begin();
  const auto finish = choose_finish(product.epilogue);
  const auto row_count = static_cast<Index>(product.rows.size());
  auto upcoming = reinterpret_cast<std::uintptr_t>(product.upcoming);
  const Index upcoming_step = std::min<Index>(divide_up(4 * panel_width, divide_up(row_count, tile_rows)), 64);
  const Index result_bytes =
      product.epilogue.result_type == DataType::float32 || product.epilogue.result_type == DataType::int32 ? 4 : 1;
  const Index result_stride = product.epilogue.stride * result_bytes;
  const char* result = static_cast<const char*>(product.result) + (product.first * result_bytes);
  const auto whole_tile = tile_function<Kind>(tile_rows, width);
  HWY_ALIGN std::int32_t sums[finish_rows * panel_width];
  for (Index first = 0; first < row_count; first += finish_rows) {
    const Index count = std::min(finish_rows, row_count - first);
    Index done = 0;
    for (; done + tile_rows <= count; done += tile_rows) {
      PROPFAN_UNROLLED for (Index row = 0; row < tile_rows; ++row, result += result_stride) __builtin_prefetch(result);
      whole_tile(&product.rows[first + done], product, upcoming, upcoming_step, sums + (done * panel_width));
    }
    if (done < count) {
      const std::uint8_t* rows[tile_rows];
      for (Index row = 0; row < tile_rows; ++row) rows[row] = product.rows[std::min(first + done + row, row_count - 1)];
      tile_function<Kind>(count - done, width)(rows, product, upcoming, upcoming_step, sums + (done * panel_width));
    }
    for (; excess != product.excesses.end() && excess->row < first + count; ++excess) {
      const Words factors = hn::Set(words, excess->word);
      const std::int8_t* weights = product.panel + 4 * width * (1 + excess->step);
      std::int32_t* to = sums + (excess->row - first) * panel_width;
      for (Index at = 0; at < width; at += lanes) {
        hn::Store(add_products<Kind>(hn::Load(words, to + at), factors, weights + 4 * at), words, to + at);
      }
    }
    if (product.weight_zeros != nullptr) take_off_weight_zeros(product, first, count, sums);
    finish(product, sums, first, count);
  }
}

#if HWY_TARGET == HWY_AVX2
/// Signed codes, raised by 128 as the kernel takes them.
HWY_INLINE Words raised(Words codes) { return hn::Xor(codes, hn::BitCast(words, hn::Set(unsigned_bytes, 128))); }

/// By how much each pair of raised codes exceeds 256. It is less than the pair's first, and lies in that one's place.
HWY_INLINE Words excess_of(Words codes) {
  const hn::Repartition<std::uint16_t, Floats> pairs;
  const auto sums = hn::SumsOf2(hn::BitCast(unsigned_bytes, codes));
  return hn::BitCast(words, hn::SaturatedSub(sums, hn::Set(pairs, 256)));
}

void cut_left(const std::uint8_t* from, std::uint8_t* to, Index count) {
  for_each_vector(count / 4, [&](Index at, Index taken) PROPFAN_INLINED {
    const Words codes = raised(load_some(words, from, at, taken));
    auto* first = reinterpret_cast<std::int32_t*>(to) + at;
    const Words cut = hn::Sub(codes, excess_of(codes));
    taken == lanes ? hn::StoreU(cut, words, first) : hn::StoreN(cut, words, first, taken);
  });
}

Index find_excesses(std::span<const std::uint8_t* const> rows, std::span<const Run> runs, Excess* to) {
  Index count = 0;
  for (std::size_t row = 0; row < rows.size(); ++row) {
    Index first_step = 0;
    for (const Run& run : runs) {
      const auto* from = reinterpret_cast<const std::int32_t*>(rows[row] + run.offset);
      for_each_vector(run.length / 4, [&](Index at, Index taken) PROPFAN_INLINED {
        const Words above = excess_of(raised(load_some(words, from, at, taken)));
        std::uint64_t found = hn::BitsFromMask(words, hn::Ne(above, hn::Zero(words)));
        if (found == 0) return;
        HWY_ALIGN std::int32_t values[lanes];
        hn::Store(above, words, values);
        for (; found != 0; found &= found - 1) {
          const int lane = std::countr_zero(found);
          to[count++] = {values[lane], static_cast<std::uint16_t>(first_step + at + lane),
                         static_cast<std::uint16_t>(row)};
        }
      });
      first_step += run.length / 4;
    }
  }
  return count;
}

void multiply_tiles(const BytePanelProduct& product, Index first_tile, Index height, Index width) {
  const auto finish = choose_finish(product.epilogue);
  const auto count = static_cast<Index>(product.rows.size());
  const Index vectors = divide_up(product.columns, lanes);
  const Index down = divide_up(height, 4);
  const Index across = divide_up(width, 4);
  auto upcoming = reinterpret_cast<std::uintptr_t>(product.upcoming);
  const Index upcoming_step = divide_up(4 * panel_width, divide_up(count, tile_rows));
  HWY_ALIGN std::int32_t sums[36 * sums_stride];
  HWY_ALIGN std::int32_t pixels[4 * pixels_stride];
  Run run = product.runs[0];
  BytePanelProduct of_place = product;
  of_place.runs = std::span(&run, 1);
  for (Index first = 0; first < count; first += tile_rows) {
    const Index taken = std::min(tile_rows, count - first);
    const std::uint8_t* rows[tile_rows];
    for (Index row = 0; row < tile_rows; ++row) rows[row] = product.rows[std::min(first + row, count - 1)];
    const auto sum = tile_function<Dot::halves>(taken, product.columns);
    for (Index place = 0; place < 36; ++place) {
      run.offset = place * run.length;
      of_place.panel = product.panel + run.offset * vectors * lanes;
      sum(rows, of_place, upcoming, upcoming_step, sums + (place * sums_stride));
    }
    for (Index row = 0; row < taken; ++row)
      restore_tile(sums + (row * panel_width), product.columns, pixels + (4 * row * panel_width));
    // Tiles that lie side by side are finished together.
    for (Index row = 0, together = 0; row < taken; row += together) {
      const Index tile = first_tile + first + row;
      const Index x = tile % across * 4;
      const Index y = tile / across % down * 4;
      together = std::min(taken - row, across - (tile % across));
      for (Index line = 0; line < std::min<Index>(4, height - y); ++line) {
        finish(product, pixels + (line * pixels_stride) + (4 * row * panel_width),
               (((tile / across / down * height) + y + line) * width) + x, std::min(4 * together, width - x));
      }
    }
  }
}
#endif

}  // namespace

void add_dot(Routines& routines) {
  routines.bytes = {lanes, panel_width, 1, 1, multiply_bytes<Dot::vnni>, prepare_left<std::uint8_t>};
  routines.bytes.sum_rows = sum_rows;
  routines.narrow_bytes = routines.bytes;
  routines.depthwise_bytes = {lanes, panel_width, 1, 2, multiply_depthwise, prepare_left<std::uint8_t>};
}

#if HWY_TARGET == HWY_AVX2
void add_dot_without_vnni(Routines& routines) {
  add_dot(routines);
  routines.narrow_bytes.multiply = multiply_bytes<Dot::saturating>;
  routines.narrow_bytes.cut_left = cut_left;
  routines.narrow_bytes.find_excesses = find_excesses;
  routines.bytes = {lanes,          panel_width,   2, 2, multiply_bytes<Dot::halves>, prepare_left<std::int16_t>,
                    transform_tile, multiply_tiles};
}
#endif

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
void propfan::cpu::add_dot_routines(InstructionSet set, Routines& routines) {
  const AddRoutines vnni = (hwy::SupportedTargets() & HWY_AVX3_DL) != 0 ? HWY_CHOOSE_AVX3_DL(add_dot) : AddRoutines{};
  const std::array<AddRoutines, 4> by_set = {nullptr, HWY_CHOOSE_AVX2(add_dot_without_vnni), HWY_CHOOSE_AVX2(add_dot),
                                             vnni};
  if (const AddRoutines add = by_set.at(static_cast<std::size_t>(set))) add(routines);
}
#endif
