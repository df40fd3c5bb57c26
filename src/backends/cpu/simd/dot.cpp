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

void multiply_bytes(const BytePanelProduct& product) {
  const ByteEpilogue& epilogue = product.epilogue;
  const bool is_plain = epilogue.residual_type == DataType::undefined && epilogue.result_type == DataType::int8 &&
                        epilogue.activation.clamp == Activation::Clamp::none && epilogue.activation.function == nullptr;
  const auto finish = is_plain ? finish_tile<true> : finish_tile<false>;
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

void add_dot(Routines& routines) {
  routines.bytes = {lanes, panel_width, sizeof(Left), left_offset, multiply_bytes, prepare_left};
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
