// The matrix kernel for bytes. Neighbours in depth make a 32-bit word, so it has the shape of the one for floats.
// VNNI takes four to a word, unsigned on the left. AVX2's product of bytes saturates, so there they are widened first.
#include <algorithm>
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

#if HWY_TARGET == HWY_AVX3_DL
using Left = std::uint8_t;
constexpr std::int32_t left_offset = 128;
constexpr Index tile_vectors = 4;

HWY_INLINE Words add_products(Words sum, Words left, Words right) {
  return hn::SumOfMulQuadAccumulate(words, hn::BitCast(hn::Repartition<Left, Floats>(), left),
                                    hn::BitCast(hn::Repartition<std::int8_t, Floats>(), right), sum);
}
#else
using Left = std::int16_t;
constexpr std::int32_t left_offset = 0;
constexpr Index tile_vectors = 2;

HWY_INLINE Words add_products(Words sum, Words left, Words right) {
  const hn::Repartition<Left, Floats> halves;
  sum = hn::Add(sum, hn::WidenMulPairwiseAdd(words, hn::BitCast(halves, left), hn::BitCast(halves, right)));
  // GCC would do all of a tile's products before the sums, and run out of registers.
  asm volatile("" : "+x"(sum.raw));
  return sum;
}
#endif
constexpr Index panel_width = tile_vectors * lanes;

/// Always sums a full tile; the caller repeats a row where it has too few.
template <Index Vectors>
void sum_tile(const std::uint8_t* const* rows, const BytePanelProduct& product, std::uintptr_t& upcoming,
              std::uintptr_t upcoming_step, std::int32_t* to) {
  const hn::Repartition<std::int8_t, Floats> right_bytes;
  Words sums[tile_rows][Vectors];
  PROPFAN_UNROLLED for (Index row = 0; row < tile_rows; ++row) {
    PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) sums[row][v] = hn::Zero(words);
  }
  const std::int8_t* panel = product.panel + 4 * Vectors * lanes;
  std::uintptr_t ahead = upcoming;
  for (const Run& run : product.runs) {
    const std::uint8_t* left[tile_rows];
    PROPFAN_UNROLLED for (Index row = 0; row < tile_rows; ++row) left[row] = rows[row] + run.offset + run.length;
    Index k = -run.length;
    do {
      Words right[Vectors];
      PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) {
        right[v] = hn::BitCast(words, hn::LoadU(right_bytes, panel + 4 * v * lanes));
      }
      panel += 4 * Vectors * lanes;
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += upcoming_step;
      PROPFAN_UNROLLED for (Index row = 0; row < tile_rows; ++row) {
        std::int32_t word = 0;
        std::memcpy(&word, left[row] + k, sizeof(word));
        const Words factor = hn::Set(words, word);
        PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) {
          sums[row][v] = add_products(sums[row][v], factor, right[v]);
        }
      }
    } while ((k += 4) != 0);
  }
  upcoming = ahead;
  PROPFAN_UNROLLED for (Index row = 0; row < tile_rows; ++row) {
    PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v)
        hn::Store(sums[row][v], words, to + row * panel_width + v * lanes);
  }
}

template <std::size_t... I>
constexpr auto list_tiles(std::index_sequence<I...> /*indices*/) {
  return std::array{&sum_tile<I + 1>...};
}
constexpr auto tile_functions = list_tiles(std::make_index_sequence<tile_vectors>());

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

void prepare_left(const std::int8_t* from, std::uint8_t* to, Index count) {
  const hn::Repartition<Left, Floats> operands;
  const hn::Rebind<std::int8_t, decltype(operands)> codes;
  constexpr Index step = hn::MaxLanes(operands);
  auto* left = reinterpret_cast<Left*>(to);
  Index at = 0;
  for (; at + step <= count; at += step) {
#if HWY_TARGET == HWY_AVX3_DL
    const auto x = hn::Add(hn::BitCast(operands, hn::LoadU(codes, from + at)), hn::Set(operands, left_offset));
#else
    const auto x = hn::PromoteTo(operands, hn::LoadU(codes, from + at));
#endif
    hn::StoreU(x, operands, left + at);
  }
  for (; at < count; ++at) left[at] = static_cast<Left>(from[at] + left_offset);
}

auto choose_finish(const ByteEpilogue& epilogue) {
  const bool is_plain = epilogue.residual_type == DataType::undefined && epilogue.result_type == DataType::int8 &&
                        epilogue.activation.clamp == Activation::Clamp::none && epilogue.activation.function == nullptr;
  return is_plain ? finish_tile<true> : finish_tile<false>;
}

void multiply_bytes(const BytePanelProduct& product) {
  const auto finish = choose_finish(product.epilogue);
  const auto row_count = static_cast<Index>(product.rows.size());
  auto upcoming = reinterpret_cast<std::uintptr_t>(product.upcoming);
  const Index upcoming_step = std::min<Index>(divide_up(4 * panel_width, divide_up(row_count, tile_rows)), 64);
  HWY_ALIGN std::int32_t sums[tile_rows * panel_width];
  for (Index first = 0; first < row_count; first += tile_rows) {
    const std::uint8_t* rows[tile_rows];
    for (Index row = 0; row < tile_rows; ++row) rows[row] = product.rows[std::min(first + row, row_count - 1)];
    tile_functions[divide_up(product.columns, lanes) - 1](rows, product, upcoming, upcoming_step, sums);
    finish(product, sums, first, std::min(tile_rows, row_count - first));
  }
}

#if HWY_TARGET == HWY_AVX2
void transform_tile(const std::int8_t* corner, Index channels, Index line_stride, std::uint8_t* to) {
  const hn::Repartition<Left, Floats> halves;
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
        hn::StoreU(down[y], halves, reinterpret_cast<Left*>(to) + (y * 4 + x) * channels + at);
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
      tile_functions[vectors - 1](rows, of_place, upcoming, upcoming_step, sums[place]);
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
#else
constexpr std::nullptr_t transform_tile = nullptr;
constexpr std::nullptr_t multiply_tiles = nullptr;
#endif

}  // namespace

void add_dot(Routines& routines) {
  routines.bytes = {lanes,          panel_width,  sizeof(Left),   left_offset,
                    multiply_bytes, prepare_left, transform_tile, multiply_tiles};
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
