// The matrix kernel for bytes. Four neighbours in depth make a 32-bit word, so it has the shape of the one for floats.
#include <algorithm>
#include <cstring>
#include <utility>

#define PROPFAN_WANTS_VNNI
#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/dot.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

#if HWY_TARGET == HWY_AVX3_DL
HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<Floats> words;
using Words = hn::Vec<decltype(words)>;

constexpr Index tile_vectors = 4;
constexpr Index panel_width = tile_vectors * lanes;

/// Always sums a full tile; the caller repeats a row where it has too few.
template <Index Vectors>
void sum_tile(const std::uint8_t* const* rows, const BytePanelProduct& product, std::uintptr_t& upcoming,
              std::uintptr_t upcoming_step, std::int32_t* to) {
  const hn::Repartition<std::uint8_t, Floats> left_bytes;
  const hn::Repartition<std::int8_t, Floats> right_bytes;
  Words sums[tile_rows][Vectors];
  PROPFAN_UNROLLED for (Index row = 0; row < tile_rows; ++row) {
    PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) sums[row][v] = hn::Zero(words);
  }
  const std::int8_t* panel = product.panel;
  std::uintptr_t ahead = upcoming;
  for (const Run& run : product.runs) {
    const std::uint8_t* left[tile_rows];
    PROPFAN_UNROLLED for (Index row = 0; row < tile_rows; ++row) left[row] = rows[row] + run.offset + run.length;
    Index k = -run.length;
    do {
      hn::Vec<decltype(right_bytes)> right[Vectors];
      PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) right[v] = hn::LoadU(right_bytes, panel + 4 * v * lanes);
      panel += 4 * Vectors * lanes;
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += upcoming_step;
      PROPFAN_UNROLLED for (Index row = 0; row < tile_rows; ++row) {
        std::int32_t word = 0;
        std::memcpy(&word, left[row] + k, sizeof(word));
        const auto factor = hn::BitCast(left_bytes, hn::Set(words, word));
        PROPFAN_UNROLLED for (Index v = 0; v < Vectors; ++v) {
          sums[row][v] = hn::SumOfMulQuadAccumulate(words, factor, right[v], sums[row][v]);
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

/// `T` is the type of the result; a byte serves for both signs.
template <class T>
void finish_tile(const BytePanelProduct& product, const std::int32_t* sums, Index first_row, Index rows) {
  const Index stride = product.stride;
  const Requantisation form = product.requantisation;
  T* to = static_cast<T*>(product.to) + first_row * stride;
  for_each_vector(product.columns, [&](Index at, Index count) HWY_ATTR {
    const Words offset = hn::Mul(hn::LoadU(words, product.column_sums + at), hn::Set(words, product.zero_point));
    const Vector scale = load(product.scales + at);
    const Vector bias = load(product.biases + at);
    for (Index row = 0; row < rows; ++row) {
      const Words sum = hn::Sub(hn::Load(words, sums + row * panel_width + at), offset);
      const Vector real = hn::MulAdd(hn::ConvertTo(floats, sum), scale, bias);
      if constexpr (std::is_same_v<T, std::int32_t>) {
        hn::StoreN(sum, words, to + row * stride + at, count);
      } else if constexpr (std::is_same_v<T, float>) {
        store(real, to + row * stride + at, count);
      } else {
        // Adding `rounder` rounds, and leaves the integer in the low bits.
        const Vector rounded =
            hn::Add(at_most(at_least(real, form.low - form.shift), form.high - form.shift), splat(rounder));
        const auto bits = hn::BitCast(hn::RebindToUnsigned<Floats>(), hn::Add(rounded, splat(form.shift)));
        const hn::Rebind<T, Floats> bytes;
        const auto result = hn::TruncateTo(bytes, bits);
        count == lanes ? hn::StoreU(result, bytes, to + row * stride + at)
                       : hn::StoreN(result, bytes, to + row * stride + at, count);
      }
    }
  });
}

void multiply_bytes(const BytePanelProduct& product) {
  const auto finish = product.type == DataType::int32     ? finish_tile<std::int32_t>
                      : product.type == DataType::float32 ? finish_tile<float>
                                                          : finish_tile<std::uint8_t>;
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

}  // namespace

void add_dot(Routines& routines) { routines.bytes = {lanes, panel_width, multiply_bytes}; }

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
void propfan::cpu::add_dot_routines(InstructionSet set, Routines& routines) {
  const AddRoutines vnni = (hwy::SupportedTargets() & HWY_AVX3_DL) != 0 ? HWY_CHOOSE_AVX3_DL(add_dot) : AddRoutines{};
  if (set == InstructionSet::avx512 && vnni != nullptr) vnni(routines);
}
#endif
