// Products with weights of 2, 4 or 8 bits. Each lane is a column, so no sum crosses lanes and a block's scales are one
// vector. Codes are taken apart in registers: into floats, or into bytes for a left operand that was rounded to int8.
#include "backends/cpu/simd/weight_codes.h"

#include <algorithm>
#include <bit>
#include <cstring>

#define PROPFAN_WANTS_VNNI
#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/weight_codes.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<Floats> words;
using Words = hn::Vec<decltype(words)>;

constexpr Index vectors = 2;
constexpr Index width = vectors * lanes;
/// How far ahead of their use the weights are fetched, in floats. The next panel follows this one.
constexpr Index reach = 1024;

template <int Bits>
constexpr int middle = 1 << (Bits - 1);

HWY_INLINE Words load_words(const float* from) { return hn::BitCast(words, load(from)); }

HWY_INLINE void fetch_ahead(const float* line) {
  PROPFAN_UNROLLED for (Index at = 0; at < width; at += 16) __builtin_prefetch(line + reach + at);
}

template <class Function>
HWY_INLINE void with_bits(Index bits, const Function& function) {
  if (bits == 2) return function(std::integral_constant<int, 2>());
  if (bits == 4) return function(std::integral_constant<int, 4>());
  function(std::integral_constant<int, 8>());
}

/// Stores `count` rows of sums from row `first` on.
void finish(const float* sums, Index first, Index count, const CodeResult& result) {
  const Destination to = result.to.at(first * result.stride, 0);
  for (Index row = 0; row < count; ++row) {
    for_each_vector(result.columns, [&](Index at, Index taken) PROPFAN_INLINED {
      const Index place = (row * result.stride) + at;
      Vector sum = load(sums + (row * width) + at);
      if (to.bias != nullptr) sum = hn::Add(sum, load(to.bias + at, taken));
      if (to.residual != nullptr) sum = hn::Add(sum, load(to.residual + place, taken));
      store(clamped(sum, to.activation.clamp), to.data + place, taken);
    });
  }
  if (to.activation.function != nullptr) to.activation.function(to.data, count, result.columns, result.stride);
}

/// That code of each word, less the middle code.
template <int Bits>
HWY_INLINE Vector centred(Words word, int place) {
  const Words shifted = hn::ShiftRightSame(word, place * Bits);
  const auto centre = [](Words x) PROPFAN_INLINED {
    return hn::Sub(hn::ConvertTo(floats, hn::And(x, hn::Set(words, (1 << Bits) - 1))), splat(middle<Bits>));
  };
#if HWY_TARGET <= HWY_AVX3
  // The permutation looks at the low four bits alone.
  if constexpr (Bits <= 4) return Vector{_mm512_permutexvar_ps(shifted.raw, centre(hn::Iota(words, 0)).raw)};
#endif
  return centre(shifted);
}

/// The zero points of a block, less the middle code.
template <int Bits>
HWY_INLINE Vector centred_zeros(const float* block, Index v) {
  return hn::Sub(load(block + width + (v * lanes)), splat(middle<Bits>));
}

template <int Bits, bool HasZeroPoints>
void sum_float_row(const CodePanel& panel, const float* left, float* to) {
  constexpr int codes = 32 / Bits;
  Vector sums[vectors] = {splat(0), splat(0)};
  const float* line = panel.data;
  for (Index done = 0; done < panel.words; done += panel.block_words) {
    const float* block = line;
    PROPFAN_UNROLLED for (int head = 0; head < (HasZeroPoints ? 2 : 1); ++head, line += width) fetch_ahead(line);
    // Two chains for each vector hide the latency of the sums.
    Vector parts[vectors][2] = {{splat(0), splat(0)}, {splat(0), splat(0)}};
    for (Index count = std::min(panel.block_words, panel.words - done); count > 0; --count) {
      fetch_ahead(line);
      PROPFAN_UNROLLED for (int place = 0; place < codes; ++place) {
        PROPFAN_UNROLLED for (Index v = 0; v < vectors; ++v) {
          Vector weight = centred<Bits>(load_words(line + (v * lanes)), place);
          if constexpr (HasZeroPoints) weight = hn::Sub(weight, centred_zeros<Bits>(block, v));
          parts[v][place % 2] = hn::MulAdd(splat(left[place]), weight, parts[v][place % 2]);
        }
      }
      line += width;
      left += codes;
    }
    PROPFAN_UNROLLED for (Index v = 0; v < vectors; ++v) {
      sums[v] = hn::MulAdd(hn::Add(parts[v][0], parts[v][1]), load(block + (v * lanes)), sums[v]);
    }
  }
  PROPFAN_UNROLLED for (Index v = 0; v < vectors; ++v) store(sums[v], to + (v * lanes));
}

void multiply_floats(const CodePanel& panel, const float* left, const CodeResult& result) {
  HWY_ALIGN float sums[width];
  for (Index row = 0; row < result.rows; ++row, left += panel.padded_depth()) {
    with_bits(panel.bits, [&](auto bits) PROPFAN_INLINED {
      (panel.has_zero_points ? sum_float_row<bits, true> : sum_float_row<bits, false>)(panel, left, sums);
    });
    finish(sums, row, 1, result);
  }
}

template <int Bits>
void widen_codes(const CodePanel& panel, Index first, Index depth, Index columns, float* to, Index stride) {
  constexpr int codes = 32 / Bits;
  const Index block_floats = (panel.head_lines() + panel.block_words) * width;
  const float* block = panel.data + (first / codes / panel.block_words * block_floats);
  for (Index word = first / codes % panel.block_words; depth > 0; depth -= codes, to += codes * stride) {
    const float* line = block + ((panel.head_lines() + word) * width);
    fetch_ahead(line);
    for (Index v = 0; v * lanes < columns; ++v) {
      const Words packed = load_words(line + (v * lanes));
      const Vector scale = load(block + (v * lanes));
      const Vector zero = panel.has_zero_points ? centred_zeros<Bits>(block, v) : splat(0);
      PROPFAN_UNROLLED for (int place = 0; place < codes; ++place) {
        if (place >= depth) break;
        store(hn::Mul(hn::Sub(centred<Bits>(packed, place), zero), scale), to + (place * stride) + (v * lanes));
      }
    }
    if (++word < panel.block_words) continue;
    word = 0;
    block += block_floats;
  }
}

void widen(const CodePanel& panel, Index first, Index depth, Index columns, float* to, Index stride) {
  with_bits(panel.bits,
            [&](auto bits) PROPFAN_INLINED { widen_codes<bits>(panel, first, depth, columns, to, stride); });
}

#if HWY_TARGET == HWY_AVX3_DL || HWY_TARGET == HWY_AVX2
constexpr hn::Repartition<std::uint8_t, Floats> unsigned_bytes;
constexpr hn::Repartition<std::int8_t, Floats> signed_bytes;
constexpr hn::Repartition<std::int16_t, Floats> halves;

/// Half of the registers hold sums.
constexpr Index most_rows = HWY_TARGET == HWY_AVX2 ? 4 : 8;

/// A mask takes the same field out of a word's four bytes. So the left operand's codes are sorted by field too:
/// with 4 bits, 0 2 4 6 | 1 3 5 7.
void sort_by_field(Index bits, std::int8_t* codes, Index count) {
  using Order = std::array<std::int8_t, 16>;
  static constexpr Order of_nibbles = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
  static constexpr Order of_pairs = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const hn::Full128<std::int8_t> group;
  const auto order = hn::LoadU(group, (bits == 4 ? of_nibbles : of_pairs).data());
  for (Index at = 0; at < count && bits < 8; at += 16) {
    hn::StoreU(hn::TableLookupBytes(hn::LoadU(group, codes + at), order), group, codes + at);
  }
}

void round_left(const CodePanel& panel, const float* row, Index depth, std::int8_t* codes, LeftBlock* blocks) {
  constexpr float least_invertible = 1e-36F;
  const hn::Rebind<std::int8_t, Floats> narrow;
  const Index block = panel.block_words * panel.codes_in_word();
  for (Index first = 0; first < depth; first += block) {
    const Index size = std::min(block, depth - first);
    // As integers, so that a NaN is the largest and reaches the result through the scale.
    Words magnitudes = hn::Zero(words);
    for_each_vector(size, [&](Index at, Index count) PROPFAN_INLINED {
      magnitudes = hn::Max(magnitudes, hn::BitCast(words, hn::Abs(load(row + first + at, count))));
    });
    const auto largest = std::bit_cast<float>(hn::ReduceMax(words, magnitudes));
    const Vector factor = splat(largest > least_invertible ? 127 / largest : 0);
    Words sums = hn::Zero(words);
    for_each_vector(size, [&](Index at, Index count) PROPFAN_INLINED {
      const Vector steps = at_least(hn::Mul(load(row + first + at, count), factor), -127);
      const Words rounded = hn::NearestInt(hn::IfThenZeroElse(hn::IsNaN(steps), steps));
      sums = hn::Add(sums, rounded);
      const auto bytes = hn::DemoteTo(narrow, rounded);
      std::int8_t* to = codes + first + at;
      count == lanes ? hn::StoreU(bytes, narrow, to) : hn::StoreN(bytes, narrow, to, count);
    });
    const std::int32_t sum = hn::ReduceSum(words, sums);
    const float scale = largest / 127;
    *blocks++ = {.scale = scale, .sum = scale * static_cast<float>(sum), .start = -sum * (1 << (panel.bits - 1))};
  }
  std::fill(codes + depth, codes + panel.padded_depth(), 0);
  sort_by_field(panel.bits, codes, panel.padded_depth());
}

/// Without VNNI the sums are pairs of int16, which hold the products of four words of 4 bits.
template <bool Vnni>
HWY_INLINE Words add_products(Words sum, Words weights, Words left) {
#if HWY_TARGET == HWY_AVX2
  if constexpr (Vnni) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(weights.raw), "x"(left.raw));
    return sum;
  }
  const auto pairs =
      hn::SatWidenMulPairwiseAdd(halves, hn::BitCast(unsigned_bytes, weights), hn::BitCast(signed_bytes, left));
  sum = hn::BitCast(words, hn::Add(hn::BitCast(halves, sum), pairs));
  asm volatile("" : "+x"(sum.raw));  // keeps the products in order, and so in registers
  return sum;
#else
  // With the intrinsic, GCC copies each sum in each step.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(left.raw));
  return sum;
#endif
}

/// Adds the products of `count` lines of codes. The rows of `left` are `stride` apart.
template <int Bits, bool Vnni, Index Rows>
HWY_INLINE void add_lines(const float* line, Index count, const std::int8_t* left, Index stride,
                          Words (&sums)[Rows][vectors]) {
  const Words mask = hn::BitCast(words, hn::Set(unsigned_bytes, (1 << Bits) - 1));
  do {
    fetch_ahead(line);
    PROPFAN_UNROLLED for (int field = 0; field < 8 / Bits; ++field, left += 4) {
      Words weights[vectors];
      PROPFAN_UNROLLED for (Index v = 0; v < vectors; ++v) {
        weights[v] = hn::And(hn::ShiftRightSame(load_words(line + (v * lanes)), field * Bits), mask);
      }
      PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
        std::int32_t four = 0;
        std::memcpy(&four, left + (row * stride), sizeof(four));
        PROPFAN_UNROLLED for (Index v = 0; v < vectors; ++v) {
          sums[row][v] = add_products<Vnni>(sums[row][v], weights[v], hn::Set(words, four));
        }
      }
    }
    line += width;
  } while (--count > 0);
}

/// Takes a block's zero points off, where they are not the middle code.
template <int Bits, Index Rows>
HWY_INLINE void subtract_zero_points(const float* block, const LeftBlock* left, Index stride, float* to) {
  fetch_ahead(block + width);
  PROPFAN_UNROLLED for (Index v = 0; v < vectors; ++v) {
    const Vector offset = hn::Mul(centred_zeros<Bits>(block, v), load(block + (v * lanes)));
    PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
      float* total = to + (row * width) + (v * lanes);
      store(hn::NegMulAdd(offset, splat(left[row * stride].sum), load(total)), total);
    }
  }
}

/// Adds `count` lines of a block to `to`. With `is_first` they are its first, and bear its sums' start.
template <int Bits, bool Vnni, Index Rows>
HWY_INLINE void add_stretch(const float* scales, const float* line, Index count, const std::int8_t* left, Index stride,
                            const LeftBlock* blocks, Index block_stride, bool is_first, float* to) {
  const auto start = [&](Index row) PROPFAN_INLINED { return hn::Set(words, blocks[row * block_stride].start); };
  Words sums[Rows][vectors];
  PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
    PROPFAN_UNROLLED for (Words& sum : sums[row]) sum = Vnni ? start(row) : hn::Zero(words);
  }
  add_lines<Bits, Vnni>(line, count, left, stride, sums);
  const Vector scale[vectors] = {load(scales), load(scales + lanes)};
  PROPFAN_UNROLLED for (Index row = 0; row < Rows; ++row) {
    const Vector factor = splat(blocks[row * block_stride].scale);
    PROPFAN_UNROLLED for (Index v = 0; v < vectors; ++v) {
      Words sum = sums[row][v];
      if constexpr (!Vnni) {
        sum = hn::WidenMulPairwiseAdd(words, hn::BitCast(halves, sum), hn::Set(halves, 1));
        if (is_first) sum = hn::Add(sum, start(row));
      }
      float* total = to + (row * width) + (v * lanes);
      store(hn::MulAdd(hn::ConvertTo(floats, sum), hn::Mul(scale[v], factor), load(total)), total);
    }
  }
}

template <int Bits, bool Vnni, Index Rows>
void sum_byte_rows(const CodePanel& given, const std::int8_t* left, const LeftBlock* blocks, float* to) {
  const CodePanel panel = given;
  const Index stride = panel.padded_depth();
  const Index block_count = panel.blocks();
  const Index stretch = Vnni ? panel.block_words : 4;
  PROPFAN_UNROLLED for (Index v = 0; v < Rows * vectors; ++v) store(splat(0), to + (v * lanes));
  const float* line = panel.data;
  for (Index done = 0; done < panel.words; done += panel.block_words, ++blocks) {
    const float* block = line;
    fetch_ahead(block);
    if (panel.has_zero_points) subtract_zero_points<Bits, Rows>(block, blocks, block_count, to);
    line += panel.head_lines() * width;
    const Index size = std::min(panel.block_words, panel.words - done);
    for (Index word = 0; word < size; word += stretch) {
      const Index count = std::min(stretch, size - word);
      add_stretch<Bits, Vnni, Rows>(block, line, count, left, stride, blocks, block_count, word == 0, to);
      line += count * width;
      left += count * (32 / Bits);
      if constexpr (Rows > 2) asm volatile("" : : "r"(to) : "memory");  // the registers are for the integer sums
    }
  }
}

/// Tiles of `Rows` from row `first` on, and then smaller ones.
template <int Bits, bool Vnni, Index Rows>
void multiply_tiles(const CodePanel& panel, const std::int8_t* left, const LeftBlock* blocks, const CodeResult& result,
                    Index first) {
  HWY_ALIGN float sums[Rows * width];
  for (; first + Rows <= result.rows; first += Rows) {
    sum_byte_rows<Bits, Vnni, Rows>(panel, left + (first * panel.padded_depth()), blocks + (first * panel.blocks()),
                                    sums);
    finish(sums, first, Rows, result);
  }
  if constexpr (Rows > 1) multiply_tiles<Bits, Vnni, Rows / 2>(panel, left, blocks, result, first);
}

template <bool Vnni>
void multiply_bytes(const CodePanel& panel, const std::int8_t* left, const LeftBlock* blocks,
                    const CodeResult& result) {
  with_bits(panel.bits, [&](auto bits) PROPFAN_INLINED {
    if constexpr (Vnni || bits < 8) multiply_tiles<bits, Vnni, most_rows>(panel, left, blocks, result, 0);
  });
}
#endif

}  // namespace

WeightCodeRoutines list_routines([[maybe_unused]] bool has_vnni) {
  WeightCodeRoutines routines{.panel_width = width, .multiply_floats = multiply_floats, .widen = widen};
#if HWY_TARGET == HWY_AVX3_DL || HWY_TARGET == HWY_AVX2
  routines.most_integer_bits = has_vnni ? 8 : 4;
  routines.round_left = round_left;
  routines.multiply_bytes = has_vnni ? multiply_bytes<true> : multiply_bytes<HWY_TARGET != HWY_AVX2>;
#endif
  return routines;
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
propfan::cpu::WeightCodeRoutines propfan::cpu::weight_code_routines(InstructionSet set) {
  using List = WeightCodeRoutines (*)(bool);
  const List avx512 = (hwy::SupportedTargets() & HWY_AVX3_DL) != 0 ? HWY_CHOOSE_AVX3_DL(list_routines) : List{};
  // A set that was not compiled is null. The second of each pair is whether it has VNNI.
  const std::array<std::pair<List, bool>, 4> by_set = {{{&HWY_STATIC_DISPATCH(list_routines), false},
                                                        {HWY_CHOOSE_AVX2(list_routines), false},
                                                        {HWY_CHOOSE_AVX2(list_routines), true},
                                                        {avx512, true}}};
  auto index = static_cast<std::size_t>(set);
  if (by_set.at(index).first == nullptr) index = by_set[1].first != nullptr ? 1 : 0;
  return by_set.at(index).first(by_set.at(index).second);
}
#endif
