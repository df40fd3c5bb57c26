// What every kernel uses: the element types, vectors of them, and reductions across threads.
#pragma once

// clang-format off
#include "narrow_floats.h"
#include "scalar_math.h"
// clang-format on

using namespace propfan;
using int64 = long long;
using uint64 = unsigned long long;

template <class T, int Count>
struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) Vector {
  using Item = T;
  static constexpr int count = Count;
  T at[Count];
};

// A host compiler gets the same names from elsewhere.
#ifdef __CUDACC_RTC__
#include "ptx.cuh"
#endif
#include "code_terms.cuh"
#include "divisor.cuh"
#include "early_launch.cuh"

INLINE unsigned block_index(int backwards) { return backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x; }
INLINE int64 thread_index() { return static_cast<int64>(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE float infinity() { return __int_as_float(0x7f800000); }

// Each type, under its DataType's name, says how it is Stored, the Wide type it is computed in, and how to convert.
namespace types {

template <class S, class W>
struct Plain {
  using Stored = S;
  using Wide = W;
  static INLINE W decode(S stored) { return stored; }
  static INLINE S encode(W wide) { return static_cast<S>(wide); }
};

template <class S, int Bits>
struct Tiny : Plain<S, int> {
  static INLINE S encode(int wide) { return static_cast<S>(static_cast<S>(wide << (8 - Bits)) >> (8 - Bits)); }
};

template <class Format>
struct Byte {
  using Stored = unsigned char;
  using Wide = float;
  static INLINE float decode(Stored stored) { return Format::decode(stored); }
  static INLINE Stored encode(float wide, bool saturate = false) { return Format::encode(wide, saturate); }
};

struct boolean : Plain<unsigned char, int> {
  static INLINE int decode(Stored stored) { return stored != 0; }
};

using float32 = Plain<float, float>;
using float64 = Plain<double, double>;
using int8 = Plain<signed char, int>;
using int16 = Plain<short, int>;
using int32 = Plain<int, int>;
using int64 = Plain<long long, long long>;
using uint8 = Plain<unsigned char, int>;
using uint16 = Plain<unsigned short, int>;
using uint32 = Plain<unsigned, unsigned>;
using uint64 = Plain<unsigned long long, unsigned long long>;
using int4 = Tiny<signed char, 4>;
using int2 = Tiny<signed char, 2>;
using uint4 = Tiny<unsigned char, 4>;
using uint2 = Tiny<unsigned char, 2>;
#if HAS_FP8
struct float8e4m3fn : Byte<narrow::float8e4m3fn> {
  static INLINE float decode(Stored stored) {
    unsigned pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<unsigned short>(stored)));
    return float16::decode(static_cast<unsigned short>(pair));
  }
  static INLINE Stored encode(float wide, bool saturate = false) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(wide));
    // Above 464 the nearest number would be the code of NaN.
    return static_cast<Stored>(saturate || fabsf(wide) <= 464 ? pair : pair | 0x7f);
  }
};
#else
using float8e4m3fn = Byte<narrow::float8e4m3fn>;
#endif
using float8e4m3fnuz = Byte<narrow::float8e4m3fnuz>;
using float8e5m2 = Byte<narrow::float8e5m2>;
using float8e5m2fnuz = Byte<narrow::float8e5m2fnuz>;
using float4e2m1 = Byte<narrow::float4e2m1>;
using float8e8m0 = Byte<narrow::float8e8m0>;

}  // namespace types

/// Encodes and stores consecutive elements at an address that is aligned to their size, up to 16 bytes.
template <class Type, int Count>
INLINE void store_elements(typename Type::Stored* to, const typename Type::Wide (&wide)[Count]) {
  if constexpr (Count % 2 == 0 && requires { Type::encode_pair(0.0F, 0.0F); }) {
    Vector<unsigned, Count / 2> pairs;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) pairs.at[i] = Type::encode_pair(wide[2 * i], wide[2 * i + 1]);
    store_vector(reinterpret_cast<unsigned*>(to), pairs);
  } else {
    Vector<typename Type::Stored, Count> stored;
#pragma unroll
    for (int i = 0; i < Count; ++i) stored.at[i] = Type::encode(wide[i]);
    store_vector(to, stored);
  }
}

/// The saturated int8 or float8e4m3fn codes of two numbers, below the low 16 bits of `upper`.
template <class To>
INLINE unsigned prepend_codes(float low, float high, unsigned upper) {
  unsigned codes;
  if constexpr (!scalar::is_real<typename To::Wide>) {
    codes = prepend_int8(low, high, upper);
  } else {
#if HAS_FP8
    asm("{.reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, %2, %1; mov.b32 %0, {pair, %3};}"
        : "=r"(codes)
        : "f"(low), "f"(high), "h"(static_cast<unsigned short>(upper)));
#else
    codes = To::encode(low, true) | To::encode(high, true) << 8 | upper << 16;
#endif
  }
  return codes;
}

/// The nearest integer plus `zero`, exactly within the range of codes. Two additions are faster than a conversion.
INLINE float round_and_shift(float x, float zero) {
  constexpr float rounder = 0x1.8p23F;
  return x + rounder + (zero - rounder);
}

/// What the nearest int8 code stands for.
INLINE float through_code(float x, float scale, float shift) {
  return fmaf(round_and_shift(fminf(fmaxf(x, -128.0F), 127.0F), 0), scale, shift);
}

/// As `store_elements`, for floats; 8-bit types round and saturate.
template <class To, int Count>
INLINE void store_rounded(typename To::Stored* to, const float (&values)[Count]) {
  if constexpr (sizeof(typename To::Stored) > 1) {
    store_elements<To, Count>(to, values);
  } else if constexpr (Count == 1) {
    *to = static_cast<typename To::Stored>(prepend_codes<To>(values[0], 0, 0));
  } else if constexpr (Count == 2) {
    *reinterpret_cast<unsigned short*>(to) = static_cast<unsigned short>(prepend_codes<To>(values[0], values[1], 0));
  } else {
    Vector<unsigned, Count / 4> words;
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      words.at[i / 4] = prepend_codes<To>(values[i], values[i + 1], prepend_codes<To>(values[i + 2], values[i + 3], 0));
    }
    store_vector(reinterpret_cast<unsigned*>(to), words);
  }
}

/// Consecutive elements as they were loaded. Halves and bytes stay in words: the compiler would otherwise give them
/// a register each.
template <class Type, int Count>
struct Elements {
  static constexpr bool paired = Count % 2 == 0 && requires { Type::decode_pair(0U); };
  static constexpr bool packed = paired || (Count % 4 == 0 && sizeof(typename Type::Stored) == 1);
  template <bool Packed, class Stored>
  struct Choice {
    using Raw = Vector<Stored, Count>;
  };
  template <class Stored>
  struct Choice<true, Stored> {
    using Raw = Vector<unsigned, Count * sizeof(Stored) / 4>;
  };
  using Raw = typename Choice<packed, typename Type::Stored>::Raw;
  Raw raw;

  static INLINE Elements load(const typename Type::Stored* from, bool wanted = true) {
    Elements result{};
    if (wanted) result.raw = load_vector<Raw::count>(reinterpret_cast<const typename Raw::Item*>(from));
    return result;
  }

  INLINE typename Type::Wide operator[](int i) const {
    if constexpr (paired) {
      const float2 pair = Type::decode_pair(raw.at[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    } else if constexpr (packed) {
      return Type::decode(static_cast<typename Type::Stored>(raw.at[i / 4] >> i % 4 * 8));
    } else {
      return Type::decode(raw.at[i]);
    }
  }
};

/// Activations for results that are rounded to 16 bits, from the hardware's tanh, which is about as accurate as those.
namespace quick {

INLINE float silu(float x) { return fmaf(0.5F * x, tanh(0.5F * x), 0.5F * x); }
INLINE float gelu_tanh(float x) { return fmaf(0.5F * x, tanh(x * fmaf(0.035677408F, x * x, 0.79788456F)), 0.5F * x); }
/// The same form, with coefficients fitted to erf: the error is below 3e-4.
INLINE float gelu(float x) { return fmaf(0.5F * x, tanh(x * fmaf(0.03470094F, x * x, 0.80015708F)), 0.5F * x); }

/// Takes whole turns off an angle. The error is below 1e-6 up to 2^24, and 1e-4 up to 2^30.
INLINE float within_a_turn(float x) {
  const float turns = rintf(x * 0.15915494F);
  return fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, x));
}
/// The hardware's error is absolute, so a small angle is its own sine.
INLINE float sin(float x) {
  const float angle = within_a_turn(x);
  return fabsf(angle) < 0.02F ? angle : __sinf(angle);
}
INLINE float cos(float x) { return __cosf(within_a_turn(x)); }

}  // namespace quick

/// The same from the hardware's power of two. They cost little more, and their error is relative: below 4e-5 of any
/// result above 1e-9.
namespace for_halves {

INLINE float sigmoid(float x) { return __fdividef(1.0F, 1.0F + power_of_two(-1.44269504F * x)); }
INLINE float silu(float x) { return x * sigmoid(x); }
INLINE float gelu_tanh(float x) { return x * sigmoid(x * fmaf(0.071354816F, x * x, 1.5957691F)); }
INLINE float gelu(float x) {
  // A fit to the logarithm of the normal distribution's tail, which goes on falling beyond the fitted range.
  const float a = fabsf(x);
  const float high = fmaf(fmaf(fmaf(-1.7286562e-6F, a, 5.9554928e-5F), a, -9.1521599e-4F), a, 8.4510837e-3F);
  const float tail =
      power_of_two(fmaf(fmaf(fmaf(fmaf(high, a, -0.053850375F), a, -0.45856977F), a, -1.1512082F), a, -1.0F));
  return x * (x < 0 ? tail : 1.0F - tail);
}

}  // namespace for_halves

INLINE int quotient(int n, Divisor by) {
  const auto high = static_cast<unsigned>(static_cast<uint64>(static_cast<unsigned>(n)) * by.multiplier >> 32);
  return static_cast<int>((high + n) >> by.shift);
}

/// Of a dividend that is not negative. `by` stands for `divisor`.
template <class Index>
INLINE Index quotient(Index n, Index divisor, Divisor by) {
  if constexpr (sizeof(Index) == 4) return quotient(n, by);
  return static_cast<Index>(static_cast<uint64>(n) / static_cast<uint64>(divisor));
}

template <class Index>
INLINE Index floor_div(Index a, Index b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

/// As in session.h.
struct Reports {
  int fault;
  int overflows[63];
};

/// A `site` of 0 is not guarded.
INLINE void report_overflow(Reports* reports, int site) {
  if (site != 0) reports->overflows[site % 63] = site;
}

/// In magnitude.
template <int Count>
INLINE float largest_finite(const float (&values)[Count]) {
  float top = 0;
  // This makes NaN of an infinity, and the maximum ignores NaN.
#pragma unroll
  for (const float value : values) top = fmaxf(top, fabsf(fmaf(value, 0.0F, value)));
  return top;
}

/// Reports a finite value that float16 would round to an infinity.
template <int Count>
INLINE void check_range(const float (&values)[Count], Reports* reports, int site) {
  if (largest_finite(values) >= 65520.0F) report_overflow(reports, site);
}

/// Rounds to float16, but leaves a value as it is if that would overflow.
INLINE float round_within_range(float x) {
  return fabsf(x) < 65520.0F ? types::float16::decode(types::float16::encode(x)) : x;
}

template <int Count>
INLINE bool has_infinity(const float (&values)[Count]) {
  float top = 0;
#pragma unroll
  for (const float value : values) top = fmaxf(top, fabsf(value));
  return top == infinity();
}

/// Reports a bad index when the thread ends. A store on the spot would keep the compiler from moving loads past it.
class IndexCheck {
 public:
  INLINE IndexCheck(Reports* reports, int fault) : reports_(reports), fault_(fault) {}
  INLINE ~IndexCheck() {
    if (has_failed_) reports_->fault = fault_;
  }

  /// Wraps a negative index. One that is still out of range gives 0, and is reported if it is `wanted`.
  INLINE int64 operator()(int64 index, int64 size, bool wanted) {
    if (index < 0) index += size;
    const bool is_valid = static_cast<uint64>(index) < static_cast<uint64>(size);
    has_failed_ |= wanted & !is_valid;
    return is_valid ? index : 0;
  }

 private:
  Reports* reports_;
  int fault_;
  bool has_failed_ = false;
};

/// Combines `value` over each run of Threads threads, a power of two, and gives all of them the result. Every thread of
/// the block must call it, and a run longer than a warp must be the whole block.
template <int Threads, class T, class Combine>
INLINE T reduce_across(T value, Combine combine) {
#pragma unroll
  for (int step = (Threads < 32 ? Threads : 32) / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, step));
  }
  if constexpr (Threads > 32) {
    __shared__ T partial[Threads / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    value = partial[0];
#pragma unroll
    for (int warp = 1; warp < Threads / 32; ++warp) value = combine(value, partial[warp]);
  }
  return value;
}

/// In a block that is Across threads wide and Down deep, combines each column's values into its first thread.
template <int Across, int Down, class T, int Count, class Combine>
INLINE void reduce_down(T (&values)[Count], Combine combine) {
  constexpr int span = Across < 32 ? 32 : Across;  // threads that need no shared memory to agree
  constexpr int layers = Across * Down / span;
#pragma unroll
  for (int step = 16; step >= Across; step /= 2) {
#pragma unroll
    for (T& value : values) value = combine(value, __shfl_xor_sync(~0U, value, step));
  }
  if constexpr (layers > 1) {
    __shared__ T partial[layers][Count][Across];
    if (threadIdx.x % span < Across) {
#pragma unroll
      for (int i = 0; i < Count; ++i) partial[threadIdx.x / span][i][threadIdx.x % Across] = values[i];
    }
    __syncthreads();
    if (threadIdx.x >= Across) return;
#pragma unroll
    for (int layer = 1; layer < layers; ++layer) {
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] = combine(values[i], partial[layer][i][threadIdx.x]);
    }
  }
}
