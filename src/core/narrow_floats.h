// Conversions between float and the narrower floating-point formats. Also compiled for the GPU, so it includes nothing.
#pragma once

#ifdef __CUDACC_RTC__
#define PROPFAN_SHARED __device__ __forceinline__
#else
#define PROPFAN_SHARED inline
#endif

namespace propfan::narrow {

template <class To, class From>
PROPFAN_SHARED To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC_RTC__
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

/// How a format spends its last codes.
enum class Special : unsigned char {
  ieee,           // the top exponent is infinity or NaN
  finite,         // only the top code is NaN
  unsigned_zero,  // the code of -0 is NaN
  none,           // every code is a number
};

template <int ExponentBits, int MantissaBits, int Bias, Special Kind>
struct Format {
  static constexpr unsigned sign_bit = 1U << (ExponentBits + MantissaBits);
  static constexpr unsigned top_exponent = ((1U << ExponentBits) - 1) << MantissaBits;
  static constexpr unsigned largest = Kind == Special::ieee     ? top_exponent - 1
                                      : Kind == Special::finite ? sign_bit - 2
                                                                : sign_bit - 1;
  static constexpr unsigned not_a_number = Kind == Special::ieee            ? top_exponent | (1U << (MantissaBits - 1))
                                           : Kind == Special::unsigned_zero ? sign_bit
                                                                            : sign_bit - 1;

  static PROPFAN_SHARED float decode(unsigned code) {
    const unsigned sign = (code & sign_bit) != 0 ? 0x80000000U : 0;
    const unsigned magnitude = code & (sign_bit - 1);
    if (Kind == Special::unsigned_zero && code == sign_bit) return bits_as<float>(0x7fc00000U);
    if (Kind == Special::ieee && magnitude == top_exponent) return bits_as<float>(sign | 0x7f800000U);
    if (magnitude > largest) return bits_as<float>(sign | 0x7fc00000U);
    if (Bias != 127 && magnitude < (1U << MantissaBits)) {
      const auto step = bits_as<float>(static_cast<unsigned>(128 - Bias - MantissaBits) << 23U);
      return bits_as<float>(sign | bits_as<unsigned>(static_cast<float>(magnitude) * step));
    }
    return bits_as<float>(sign | ((magnitude << (23 - MantissaBits)) + (static_cast<unsigned>(127 - Bias) << 23U)));
  }

  /// Rounds to nearest, ties to even. What is too large becomes the largest number if `saturate`, else infinity or NaN.
  static PROPFAN_SHARED unsigned encode(float number, bool saturate) {
    const auto bits = bits_as<unsigned>(number);
    const unsigned sign = (bits >> 31U) != 0 ? sign_bit : 0;
    const unsigned magnitude = bits & 0x7fffffffU;
    if (magnitude > 0x7f800000U) return Kind == Special::none ? sign_bit : sign | not_a_number;
    const int stored_exponent = static_cast<int>(magnitude >> 23U);
    const unsigned significand = (magnitude & 0x7fffffU) | (stored_exponent != 0 ? 0x800000U : 0);
    const int exponent = (stored_exponent != 0 ? stored_exponent : 1) - 127 + Bias;
    const int dropped = 23 - MantissaBits + (exponent < 1 ? 1 - exponent : 0);
    unsigned code = 0;
    if (dropped < 26) {
      code = (exponent > 1 ? static_cast<unsigned>(exponent - 1) << MantissaBits : 0) + (significand >> dropped);
      const unsigned rest = significand & ((1U << dropped) - 1);
      const unsigned tie = 1U << (dropped - 1);
      if (rest > tie || (rest == tie && (code & 1U) != 0)) ++code;
    }
    if (code > largest) {
      if (saturate || Kind == Special::none) return sign | largest;
      return sign | (Kind == Special::ieee ? top_exponent : not_a_number);
    }
    return Kind == Special::unsigned_zero && code == 0 ? 0 : sign | code;
  }
};

// Named as the data types are, so that generated code can spell them.
using float16 = Format<5, 10, 15, Special::ieee>;
using bfloat16 = Format<8, 7, 127, Special::ieee>;
using float8e4m3fn = Format<4, 3, 7, Special::finite>;
using float8e4m3fnuz = Format<4, 3, 8, Special::unsigned_zero>;
using float8e5m2 = Format<5, 2, 15, Special::ieee>;
using float8e5m2fnuz = Format<5, 2, 16, Special::unsigned_zero>;
using float4e2m1 = Format<2, 1, 1, Special::none>;

/// A power of two with no sign. Encoding rounds up, as ONNX's Cast does by default.
struct float8e8m0 {
  static PROPFAN_SHARED float decode(unsigned code) {
    return bits_as<float>(code == 255 ? 0x7fc00000U : code == 0 ? 0x400000U : code << 23U);
  }
  static PROPFAN_SHARED unsigned encode(float number, bool saturate) {
    const unsigned magnitude = bits_as<unsigned>(number) & 0x7fffffffU;
    if (magnitude > 0x7f800000U) return 255;
    const unsigned code = magnitude <= 0x400000U ? 0 : (magnitude + 0x7fffffU) >> 23U;
    return code > 254 && saturate ? 254 : code;
  }
};

/// A float that a narrower format rounds as it would round `number`: inexact results get an odd last bit.
PROPFAN_SHARED float round_to_odd(double number) {
  const auto nearest = static_cast<float>(number);
  const auto bits = bits_as<unsigned>(nearest);
  if (nearest == number || (bits & 1U) != 0 || (bits & 0x7fffffffU) >= 0x7f800000U) return nearest;
  const bool too_large = number > 0 ? nearest > number : nearest < number;
  return bits_as<float>(too_large ? bits - 1 : bits + 1);
}

/// Truncates. NaN gives 0 and what is out of range the nearest end, so that all devices agree.
template <class Float>
PROPFAN_SHARED long long to_signed(Float number) {
  if (number >= static_cast<Float>(9223372036854775808.0)) return 0x7fffffffffffffffLL;
  if (number > static_cast<Float>(-9223372036854775808.0)) return static_cast<long long>(number);
  return number < 0 ? -0x7fffffffffffffffLL - 1 : 0;
}

template <class Float>
PROPFAN_SHARED unsigned long long to_unsigned(Float number) {
  if (number >= static_cast<Float>(18446744073709551616.0)) return ~0ULL;
  return number > 0 ? static_cast<unsigned long long>(number) : static_cast<unsigned long long>(to_signed(number));
}

}  // namespace propfan::narrow
