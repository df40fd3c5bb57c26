// Conversion of runs of elements: a block is loaded into its compute type, and stored from there.
#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "core/error.h"
#include "core/narrow_floats.h"
#include "core/types.h"

namespace propfan {
namespace {

using std::int64_t;

template <class From, class To, class Function>
void each(const void* from, void* to, int64_t count, Function function) {
  for (int64_t i = 0; i < count; ++i) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 is a number, and keeps its sign
    static_cast<To*>(to)[i] = static_cast<To>(function(static_cast<const From*>(from)[i]));
  }
}

/// Calls `visit(format, stored)` with a value of a narrow float's format and of the integer that stores it.
template <class Visit>
bool with_narrow_float(DataType type, Visit visit) {
  // clang-format off
  switch (type) {
    case DataType::float16: visit(narrow::float16{}, std::uint16_t{}); return true;
    case DataType::bfloat16: visit(narrow::bfloat16{}, std::uint16_t{}); return true;
    case DataType::float8e4m3fn: visit(narrow::float8e4m3fn{}, std::uint8_t{}); return true;
    case DataType::float8e4m3fnuz: visit(narrow::float8e4m3fnuz{}, std::uint8_t{}); return true;
    case DataType::float8e5m2: visit(narrow::float8e5m2{}, std::uint8_t{}); return true;
    case DataType::float8e5m2fnuz: visit(narrow::float8e5m2fnuz{}, std::uint8_t{}); return true;
    case DataType::float4e2m1: visit(narrow::float4e2m1{}, std::uint8_t{}); return true;
    case DataType::float8e8m0: visit(narrow::float8e8m0{}, std::uint8_t{}); return true;
    default: return false;
  }
  // clang-format on
}

#ifdef __x86_64__
// Weights pass through these at every build. They return how many elements they did. The compilers' own builtins
// spare this file <immintrin.h>.
bool has_f16c() {
  static const bool present = [] {
    std::array<unsigned, 4> words{};
    return __builtin_cpu_supports("avx") && __get_cpuid(1, words.data(), &words[1], &words[2], &words[3]) != 0 &&
           (words[2] & static_cast<unsigned>(bit_F16C)) != 0;
  }();
  return present;
}

__attribute__((target("avx,f16c"))) int64_t narrow_quickly(const float* from, std::uint16_t* to, int64_t count) {
  int64_t done = 0;
  for (; done + 8 <= count; done += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + done), _MM_FROUND_TO_NEAREST_INT);
    std::memcpy(to + done, &halves, sizeof(halves));
  }
  return done;
}

__attribute__((target("avx,f16c"))) int64_t widen_quickly(const std::uint16_t* from, float* to, int64_t count) {
  int64_t done = 0;
  for (; done + 8 <= count; done += 8) {
    __m128i halves;
    std::memcpy(&halves, from + done, sizeof(halves));
    _mm256_storeu_ps(to + done, _mm256_cvtph_ps(halves));
  }
  return done;
}
#endif

int64_t convert_quickly([[maybe_unused]] const void* from, [[maybe_unused]] DataType from_type,
                        [[maybe_unused]] void* to, [[maybe_unused]] DataType to_type, [[maybe_unused]] int64_t count) {
#ifdef __x86_64__
  if (from_type == DataType::float32 && to_type == DataType::float16 && has_f16c()) {
    return narrow_quickly(static_cast<const float*>(from), static_cast<std::uint16_t*>(to), count);
  }
  if (from_type == DataType::float16 && to_type == DataType::float32 && has_f16c()) {
    return widen_quickly(static_cast<const std::uint16_t*>(from), static_cast<float*>(to), count);
  }
#endif
  return 0;
}

/// For types that are not their own compute type.
void load(const void* from, DataType type, void* to, int64_t count) {
  const bool narrow_float = with_narrow_float(type, [&](auto format, auto stored) {
    each<decltype(stored), float>(from, to, count, [](unsigned code) { return decltype(format)::decode(code); });
  });
  if (narrow_float) return;
  const auto same = [](auto number) { return number; };
  const bool sign = is_signed_integer(type);
  if (type == DataType::boolean) {
    each<std::uint8_t, int64_t>(from, to, count, [](std::uint8_t byte) { return byte != 0; });
  } else if (size_of(type) == 1) {
    sign ? each<std::int8_t, int64_t>(from, to, count, same) : each<std::uint8_t, int64_t>(from, to, count, same);
  } else if (size_of(type) == 2) {
    sign ? each<std::int16_t, int64_t>(from, to, count, same) : each<std::uint16_t, int64_t>(from, to, count, same);
  } else {
    sign ? each<std::int32_t, int64_t>(from, to, count, same) : each<std::uint32_t, int64_t>(from, to, count, same);
  }
}

template <class From>
void store_integers(const void* from, void* to, DataType type, int64_t count) {
  const auto whole = [](From number) {
    if constexpr (std::is_floating_point_v<From>) {
      return static_cast<std::uint64_t>(narrow::to_signed(number));
    } else {
      return static_cast<std::uint64_t>(number);
    }
  };
  const int bits = bit_width(type);
  if (bits <= 8) {
    const auto unused = static_cast<unsigned>(64 - bits);
    const bool sign = is_signed_integer(type);
    each<From, std::uint8_t>(from, to, count, [&](From number) {
      const std::uint64_t top = whole(number) << unused;
      return sign ? static_cast<std::uint64_t>(static_cast<int64_t>(top) >> unused) : top >> unused;
    });
  } else if (bits == 16) {
    each<From, std::uint16_t>(from, to, count, whole);
  } else if (bits == 32) {
    each<From, std::uint32_t>(from, to, count, whole);
  } else if (type == DataType::uint64 && std::is_floating_point_v<From>) {
    each<From, std::uint64_t>(from, to, count,
                              [](From number) { return narrow::to_unsigned(static_cast<double>(number)); });
  } else {
    each<From, std::uint64_t>(from, to, count, whole);
  }
}

template <class From>
void store(const void* from, void* to, DataType type, int64_t count, bool saturate) {
  const auto same = [](From number) { return number; };
  if (type == DataType::float32) {
    each<From, float>(from, to, count, same);
  } else if (type == DataType::float64) {
    each<From, double>(from, to, count, same);
  } else if (type == DataType::boolean) {
    each<From, std::uint8_t>(from, to, count, [](From number) { return number != 0; });
  } else if (is_integer(type)) {
    store_integers<From>(from, to, type, count);
  } else if constexpr (std::is_same_v<From, float>) {
    const bool limit = saturate && !is_half(type);
    with_narrow_float(type, [&](auto format, auto stored) {
      each<float, decltype(stored)>(from, to, count,
                                    [limit](float number) { return decltype(format)::encode(number, limit); });
    });
  } else {
    std::vector<float> floats(static_cast<std::size_t>(count));
    each<From, float>(from, floats.data(), count,
                      [](From number) { return narrow::round_to_odd(static_cast<double>(number)); });
    store<float>(floats.data(), to, type, count, saturate);
  }
}

}  // namespace

void convert(const void* from, DataType from_type, void* to, DataType to_type, int64_t count, bool saturate) {
  for (const DataType type : {from_type, to_type}) {
    if (type == DataType::string || size_of(type) == 0) {
      fail(ErrorCode::invalid_argument, "cannot convert {} to {}: both must be numeric", from_type, to_type);
    }
  }
  if (count == 0) return;
  if (from_type == to_type) {
    std::memmove(to, from, static_cast<std::size_t>(count) * size_of(to_type));
    return;
  }
  constexpr int64_t block = 512;
  std::array<double, block> staged;  // NOLINT(cppcoreguidelines-pro-type-member-init): written before it is read
  const DataType wide = compute_type(from_type);
  for (int64_t done = convert_quickly(from, from_type, to, to_type, count); done < count; done += block) {
    const int64_t size = std::min(block, count - done);
    const void* source = static_cast<const char*>(from) + (static_cast<std::size_t>(done) * size_of(from_type));
    void* target = static_cast<char*>(to) + (static_cast<std::size_t>(done) * size_of(to_type));
    if (wide != from_type) {
      load(source, from_type, wide == to_type ? target : staged.data(), size);
      if (wide == to_type) continue;
      source = staged.data();
    }
    const auto function = wide == DataType::float32   ? store<float>
                          : wide == DataType::float64 ? store<double>
                          : wide == DataType::int64   ? store<int64_t>
                                                      : store<std::uint64_t>;
    function(source, target, to_type, size, saturate);
  }
}

}  // namespace propfan
