// The matrix kernel for bytes. Neighbours in depth make a 32-bit word, so it has the shape of the one for floats.
// VNNI takes four to a word, unsigned on the left. AVX2's product of bytes can saturate if the left ones exceed 128, so
// there they are either widened first, or cut off at a safe value, with the few excesses multiplied afterwards.
#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#define PROPFAN_WANTS_VNNI
#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/dot.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

#if HWY_TARGET == HWY_AVX3_DL || HWY_TARGET == HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<Floats> words;
constexpr hn::Rebind<std::int8_t, Floats> code_bytes;
using Words = hn::Vec<decltype(words)>;

constexpr Index tile_vectors = HWY_TARGET == HWY_AVX3_DL ? 4 : 2;
constexpr Index panel_width = tile_vectors * lanes;

template <class Left>
constexpr std::int32_t left_offset = sizeof(Left) == 1 ? 128 : 0;

template <class Left>
HWY_INLINE Words add_products(Words sum, Words left, Words right) {
  const auto factors = hn::BitCast(hn::Repartition<Left, Floats>(), left);
  const auto weights = hn::BitCast(hn::Repartition<std::make_signed_t<Left>, Floats>(), right);
#if HWY_TARGET == HWY_AVX2
  const hn::Repartition<std::int16_t, Floats> halves;
  if constexpr (sizeof(Left) == 1) {
    const auto pairs = hn::SatWidenMulPairwiseAdd(halves, factors, weights);
    sum = hn::Add(sum, hn::WidenMulPairwiseAdd(words, pairs, hn::Set(halves, 1)));
  } else {
    sum = hn::Add(sum, hn::WidenMulPairwiseAdd(words, factors, weights));
  }
  // GCC would do all of a tile's products before the sums, and run out of registers.
  asm volatile("" : "+x"(sum.raw));
  return sum;
#else
  return hn::SumOfMulQuadAccumulate(words, factors, weights, sum);
#endif
}

HWY_INLINE Words load_words(const std::int8_t* from) {
  return hn::BitCast(words, hn::LoadU(hn::Repartition<std::int8_t, Floats>(), from));
}

template <class Left, Index Rows, Index Vectors>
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
      Words right[Vectors];
      PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) right[v] = load_words(panel + 4 * v * lanes);
      panel += 4 * Vectors * lanes;
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += upcoming_step;
      PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
        std::int32_t word = 0;
        std::memcpy(&word, left[row] + k, sizeof(word));
        const Words factor = hn::Set(words, word);
        PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) {
          sums[row][v] = add_products<Left>(sums[row][v], factor, right[v]);
        }
      }
    } while ((k += 4) != 0);
  }
  upcoming = ahead;
  PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
    PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v)
        hn::Store(sums[row][v], words, to + row * panel_width + v * lanes);
  }
}

template <class Left, std::size_t... I>
constexpr auto list_tiles(std::index_sequence<I...> /*indices*/) {
  return std::array{&sum_tile<Left, (I % 3 + 1) * 2, I / 3 + 1>...};
}

/// For an even number of rows; the caller repeats one where it has too few.
template <class Left>
auto tile_function(Index rows, Index columns) {
  static constexpr auto functions = list_tiles<Left>(std::make_index_sequence<3 * tile_vectors>());
  return functions[(divide_up(columns, lanes) - 1) * 3 + (std::min(rows, tile_rows) - 1) / 2];
}

template <class Tag>
HWY_INLINE hn::Vec<Tag> load_some(Tag tag, const void* from, Index at, Index count) {
  const auto* first = static_cast<const hn::TFromD<Tag>*>(from) + at;
  return count == lanes ? hn::LoadU(tag, first) : hn::LoadN(tag, first, count);
}

HWY_INLINE Vector load_residual(const void* residual, DataType type, Index at, Index count) {
  if (type == DataType::float16) {
    return hn::PromoteTo(floats, load_some(hn::Rebind<hwy::float16_t, Floats>(), residual, at, count));
  }
  return hn::ConvertTo(floats, hn::PromoteTo(words, load_some(code_bytes, residual, at, count)));
}

HWY_INLINE void store_result(Vector x, void* result, const ByteEpilogue& epilogue, Index at, Index count) {
  if (epilogue.result_type == DataType::float32) {
    return store(hn::Mul(x, splat(epilogue.result_factor)), static_cast<float*>(result) + at, count);
  }
  // Adding `rounder` rounds, and leaves the integer in the low bits.
  const Vector rounded = hn::MulAdd(x, splat(epilogue.result_factor), splat(rounder));
  const Vector saturated = at_most(at_least(rounded, rounder - 128), rounder + 127);
  const hn::RebindToUnsigned<decltype(code_bytes)> bytes;
  const auto codes = hn::TruncateTo(bytes, hn::BitCast(hn::RebindToUnsigned<Floats>(), saturated));
  auto* to = static_cast<std::uint8_t*>(result) + at;
  count == lanes ? hn::StoreU(codes, bytes, to) : hn::StoreN(codes, bytes, to, count);
}

/// `Plain` has no residual and no activation, and gives bytes: the commonest, and the one whose tests would cost most.
template <bool Plain>
void finish_tile(const BytePanelProduct& product, const std::int32_t* sums, Index first_row, Index rows) {
  HWY_ALIGN float reals[tile_rows * panel_width];
  ByteEpilogue epilogue = product.epilogue;
  if (Plain) epilogue = {{}, DataType::undefined, 1, DataType::int8, epilogue.result_factor, epilogue.stride};
  const Index first = product.first + first_row * epilogue.stride;
  const void* residual = product.residual;
  void* result = product.result;
  for_each_vector(product.columns, [&](Index at, Index count) PROPFAN_INLINED {
    const Words offset = hn::LoadU(words, reinterpret_cast<const std::int32_t*>(product.panel) + at);
    const Vector scale = load(product.scales + at, count);
    const Vector bias = load(product.biases + at, count);
    for (Index row = 0, place = first + at; row < rows; ++row, place += epilogue.stride) {
      const Words sum = hn::Add(hn::Load(words, sums + row * panel_width + at), offset);
      Vector x = hn::MulAdd(hn::ConvertTo(floats, sum), scale, bias);
      if (epilogue.residual_type != DataType::undefined) {
        x = hn::MulAdd(load_residual(residual, epilogue.residual_type, place, count), splat(epilogue.residual_scale),
                       x);
      }
      if (epilogue.activation.function == nullptr) {
        store_result(clamped(x, epilogue.activation.clamp), result, epilogue, place, count);
      } else {
        store(x, reals + row * panel_width + at);
      }
    }
  });
  if (epilogue.activation.function == nullptr) return;
  epilogue.activation.function(reals, rows, product.columns, panel_width);
  for (Index row = 0; row < rows; ++row) {
    for_each_vector(product.columns, [&](Index at, Index count) PROPFAN_INLINED {
      store_result(load(reals + row * panel_width + at), result, epilogue, first + row * epilogue.stride + at, count);
    });
  }
}

template <class Left>
void prepare_left(const std::int8_t* from, std::uint8_t* to, Index count, std::int8_t most) {
  const hn::Repartition<Left, Floats> operands;
  const hn::Rebind<std::int8_t, decltype(operands)> codes;
  constexpr Index step = hn::MaxLanes(operands);
  auto* left = reinterpret_cast<Left*>(to);
  Index at = 0;
  for (; at + step <= count; at += step) {
    const auto x = hn::Min(hn::LoadU(codes, from + at), hn::Set(codes, most));
    if constexpr (sizeof(Left) == 1) {
      hn::StoreU(hn::Add(hn::BitCast(operands, x), hn::Set(operands, left_offset<Left>)), operands, left + at);
    } else {
      hn::StoreU(hn::PromoteTo(operands, x), operands, left + at);
    }
  }
  for (; at < count; ++at) left[at] = static_cast<Left>(std::min(from[at], most) + left_offset<Left>);
}

auto choose_finish(const ByteEpilogue& epilogue) {
  const bool is_plain = epilogue.residual_type == DataType::undefined && epilogue.result_type == DataType::int8 &&
                        epilogue.activation.clamp == Activation::Clamp::none && epilogue.activation.function == nullptr;
  return is_plain ? finish_tile<true> : finish_tile<false>;
}

template <class Left>
void multiply_bytes(const BytePanelProduct& product) {
  const Index width = round_up(product.columns, lanes);
  auto excess = product.excesses.begin();
  const auto finish = choose_finish(product.epilogue);
  const auto row_count = static_cast<Index>(product.rows.size());
  auto upcoming = reinterpret_cast<std::uintptr_t>(product.upcoming);
  const Index upcoming_step = std::min<Index>(divide_up(4 * panel_width, divide_up(row_count, tile_rows)), 64);
  HWY_ALIGN std::int32_t sums[tile_rows * panel_width];
  for (Index first = 0; first < row_count; first += tile_rows) {
    const std::uint8_t* rows[tile_rows];
    for (Index row = 0; row < tile_rows; ++row) rows[row] = product.rows[std::min(first + row, row_count - 1)];
    tile_function<Left>(row_count - first, width)(rows, product, upcoming, upcoming_step, sums);
    for (; excess != product.excesses.end() && excess->row < first + tile_rows; ++excess) {
      const Words factors = hn::Set(words, excess->word);
      const std::int8_t* weights = product.panel + 4 * width * (1 + excess->step);
      std::int32_t* to = sums + (excess->row - first) * panel_width;
      for (Index at = 0; at < width; at += lanes) {
        hn::Store(add_products<Left>(hn::Load(words, to + at), factors, load_words(weights + 4 * at)), words, to + at);
      }
    }
    finish(product, sums, first, std::min(tile_rows, row_count - first));
  }
}

#if HWY_TARGET == HWY_AVX2
Index find_excesses(std::span<const std::uint8_t* const> rows, std::span<const Run> runs, std::int8_t most,
                    Excess* to) {
  const hn::Repartition<std::int8_t, Floats> codes;
  const auto limit = hn::Set(codes, most);
  Index count = 0;
  for (std::size_t row = 0; row < rows.size(); ++row) {
    Index first_step = 0;
    for (const Run& run : runs) {
      const auto* from = reinterpret_cast<const std::int32_t*>(rows[row] + run.offset);
      for_each_vector(run.length / 4, [&](Index at, Index taken) PROPFAN_INLINED {
        const auto above = hn::Sub(hn::Max(hn::BitCast(codes, load_some(words, from, at, taken)), limit), limit);
        std::uint64_t found = hn::BitsFromMask(words, hn::Ne(hn::BitCast(words, above), hn::Zero(words)));
        if (found == 0) return;
        HWY_ALIGN std::int32_t values[lanes];
        hn::Store(hn::BitCast(words, above), words, values);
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

void transform_tile(const std::int8_t* corner, Index channels, Index line_stride, std::uint8_t* to) {
  const hn::Repartition<std::int16_t, Floats> halves;
  using Halves = hn::Vec<decltype(halves)>;
  const auto transform = [](Halves a, Halves b, Halves c, Halves d) PROPFAN_INLINED {
    return std::array{hn::Sub(a, c), hn::Add(b, c), hn::Sub(c, b), hn::Sub(b, d)};
  };
  for (Index at = 0; at < channels; at += 2 * lanes) {
    std::array<Halves, 4> lines[4];
    PROPFAN_UNROLLED for (Index y = 0; y < 4; ++y) {
      const auto pixel = [&](Index x) PROPFAN_INLINED {
        const hn::Rebind<std::int8_t, decltype(halves)> codes;
        return hn::PromoteTo(halves, hn::LoadU(codes, corner + y * line_stride + x * channels + at));
      };
      lines[y] = transform(pixel(0), pixel(1), pixel(2), pixel(3));
    }
    PROPFAN_UNROLLED for (Index x = 0; x < 4; ++x) {
      const auto down = transform(lines[0][x], lines[1][x], lines[2][x], lines[3][x]);
      PROPFAN_UNROLLED for (Index y = 0; y < 4; ++y) {
        hn::StoreU(down[y], halves, reinterpret_cast<std::int16_t*>(to) + (y * 4 + x) * channels + at);
      }
    }
  }
}

/// From one tile's 16 places, which are a tile of sums apart, to its four pixels.
HWY_INLINE void restore_tile(const std::int32_t* from, Index columns, std::int32_t* to) {
  const auto transform = [](Words a, Words b, Words c, Words d) PROPFAN_INLINED {
    return std::array{hn::Add(hn::Add(a, b), c), hn::Sub(hn::Sub(b, c), d)};
  };
  for (Index at = 0; at < columns; at += lanes) {
    std::array<Words, 2> lines[4];
    PROPFAN_UNROLLED for (Index y = 0; y < 4; ++y) {
      const auto place = [&](Index x) PROPFAN_INLINED {
        return hn::Load(words, from + (y * 4 + x) * tile_rows * panel_width + at);
      };
      lines[y] = transform(place(0), place(1), place(2), place(3));
    }
    PROPFAN_UNROLLED for (Index x = 0; x < 2; ++x) {
      const auto down = transform(lines[0][x], lines[1][x], lines[2][x], lines[3][x]);
      PROPFAN_UNROLLED for (Index y = 0; y < 2; ++y) {
        hn::Store(hn::ShiftRight<2>(down[y]), words, to + (y * 2 + x) * panel_width + at);
      }
    }
  }
}

void multiply_tiles(const BytePanelProduct& product, Index first_tile, Index height, Index width) {
  const auto finish = choose_finish(product.epilogue);
  const auto count = static_cast<Index>(product.rows.size());
  const Index vectors = divide_up(product.columns, lanes);
  const Index down = divide_up(height, 2);
  const Index across = divide_up(width, 2);
  auto upcoming = reinterpret_cast<std::uintptr_t>(product.upcoming);
  const Index upcoming_step = divide_up(4 * panel_width, divide_up(count, tile_rows));
  HWY_ALIGN std::int32_t sums[16][tile_rows * panel_width];
  HWY_ALIGN std::int32_t pixels[4 * panel_width];
  Run run = product.runs[0];
  BytePanelProduct of_place = product;
  of_place.runs = std::span(&run, 1);
  for (Index first = 0; first < count; first += tile_rows) {
    const std::uint8_t* rows[tile_rows];
    for (Index row = 0; row < tile_rows; ++row) rows[row] = product.rows[std::min(first + row, count - 1)];
    for (Index place = 0; place < 16; ++place) {
      run.offset = place * run.length;
      of_place.panel = product.panel + run.offset * vectors * lanes;
      tile_function<std::int16_t>(count - first, product.columns)(rows, of_place, upcoming, upcoming_step, sums[place]);
    }
    for (Index row = 0; row < std::min(tile_rows, count - first); ++row) {
      restore_tile(sums[0] + row * panel_width, product.columns, pixels);
      const Index tile = first_tile + first + row;
      const Index x = tile % across * 2;
      const Index y = tile / across % down * 2;
      for (Index line = 0; line < std::min<Index>(2, height - y); ++line) {
        finish(product, pixels + line * 2 * panel_width, (tile / across / down * height + y + line) * width + x,
               std::min<Index>(2, width - x));
      }
    }
  }
}
#endif

}  // namespace

void add_dot(Routines& routines) {
  const ByteRoutines in_bytes = {lanes, panel_width, 1, 128, multiply_bytes<std::uint8_t>, prepare_left<std::uint8_t>};
#if HWY_TARGET == HWY_AVX2
  routines.bytes = {lanes,          panel_width,   2, 0, multiply_bytes<std::int16_t>, prepare_left<std::int16_t>,
                    transform_tile, multiply_tiles};
  routines.low_bytes = in_bytes;
  routines.low_bytes.find_excesses = find_excesses;
#else
  routines.bytes = routines.low_bytes = in_bytes;
#endif
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
void propfan::cpu::add_dot_routines(InstructionSet set, Routines& routines) {
  const AddRoutines vnni = (hwy::SupportedTargets() & HWY_AVX3_DL) != 0 ? HWY_CHOOSE_AVX3_DL(add_dot) : AddRoutines{};
  const std::array<AddRoutines, 3> by_set = {nullptr, HWY_CHOOSE_AVX2(add_dot), vnni};
  if (const AddRoutines add = by_set.at(static_cast<std::size_t>(set))) add(routines);
}
#endif
