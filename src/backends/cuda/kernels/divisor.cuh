// Division by a number that only the launch knows, as a product and a shift. The host includes this too.
#pragma once

/// For dividends from 0 to 2^31 - 1.
struct Divisor {
  unsigned multiplier = 0;
  int shift = 0;

  /// A number below 1 is taken for 1. One of 2^31 or more gives quotients of 0.
  static constexpr Divisor of(long long number) {
    constexpr unsigned long long largest = 1ULL << 31U;
    const unsigned long long positive = number < 1 ? 1 : static_cast<unsigned long long>(number);
    const unsigned long long divisor = positive < largest ? positive : largest;
    unsigned shift = 0;
    while ((1ULL << shift) < divisor) ++shift;
    return {.multiplier = static_cast<unsigned>(((((1ULL << shift) - divisor) << 32U) / divisor) + 1),
            .shift = static_cast<int>(shift)};
  }
};
