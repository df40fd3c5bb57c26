// A transform of n points evaluates polynomials at 0, at n / 2 - 1 pairs of p and -p, and at infinity, in that order.
#include "backends/cpu/simd/winograd.h"

#include <algorithm>
#include <utility>

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/winograd.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/separable-inl.h"

HWY_BEFORE_NAMESPACE();
namespace propfan::cpu::HWY_NAMESPACE {
namespace {

template <int Points>
struct Coefficients {
  static constexpr int pairs = (Points / 2) - 1;

  /// Points on both sides of 1 round less than 1, 2 and 3 do.
  static constexpr double point(int pair) {
    return Points == 4 ? 1 : Points == 6 ? std::array{0.625, 1.5}[pair] : std::array{0.5, 1.0, 2.0}[pair];
  }

  constexpr Coefficients() {
    for (int own = 0; own <= pairs; ++own) {
      const double square = own < pairs ? point(own) * point(own) : 0;
      double terms[pairs + 1] = {1};
      double value = own < pairs ? 2 * square : 1;
      for (int other = 0; other < pairs; ++other) {
        if (other == own) continue;
        const double root = point(other) * point(other);
        for (int i = pairs; i >= 0; --i) terms[i] = (i > 0 ? terms[i - 1] : 0) - (root * terms[i]);
        value *= square - root;
      }
      for (int i = 0; i <= pairs; ++i) vanishing[own][i] = static_cast<float>(terms[i]);
      divisors[own] = static_cast<float>(value);
    }
    for (int pair = 0; pair < pairs; ++pair) {
      for (int i = 0; i < Points; ++i) powers[pair][i] = i > 0 ? powers[pair][i - 1] * float(point(pair)) : 1;
    }
  }

  /// For each pair and then for 0: the polynomial in x² that is 0 at all other pairs, from its lowest term up.
  float vanishing[pairs + 1][pairs + 1] = {};
  float divisors[pairs + 1] = {};  // which turn those into Lagrange's polynomials
  float powers[pairs][Points] = {};
};

/// The transforms along one axis.
template <int Size, int Taps>
struct Line {
  static constexpr int points = Size + Taps - 1;
  static constexpr Coefficients<points> table = {};
  static constexpr int pairs = table.pairs;

  /// y[0] and y[1] are even + point * odd and even - point * odd.
  static HWY_INLINE void both_signs(int pair, Vector even, Vector odd, Vector* y) {
    y[0] = hn::MulAdd(splat(table.powers[pair][1]), odd, even);
    y[1] = hn::NegMulAdd(splat(table.powers[pair][1]), odd, even);
  }
  /// Every other one of `x`, times the terms of a vanishing polynomial. The highest of those is 1.
  static HWY_INLINE Vector weigh(int own, const Vector* x) {
    const int degree = own < pairs ? pairs - 1 : pairs;
    Vector sum = x[2 * degree];
    PROPFAN_UNROLLED for (int i = 0; i < degree; ++i) sum = hn::MulAdd(splat(table.vanishing[own][i]), x[2 * i], sum);
    return sum;
  }

  static HWY_INLINE void input(const Vector* x, Vector* y) {
    y[0] = weigh(pairs, x);
    PROPFAN_UNROLLED for (int pair = 0; pair < pairs; ++pair) {
      both_signs(pair, weigh(pair, x + 2), weigh(pair, x + 1), y + 1 + (2 * pair));
    }
    y[points - 1] = weigh(pairs, x + 1);
  }

  static HWY_INLINE void weights(const Vector* w, Vector* y) {
    y[0] = hn::Div(w[0], splat(table.divisors[pairs]));
    PROPFAN_UNROLLED for (int pair = 0; pair < pairs; ++pair) {
      Vector sums[2] = {w[0], w[1]};
      PROPFAN_UNROLLED for (int tap = 2; tap < Taps; ++tap) {
        sums[tap % 2] = hn::MulAdd(splat(table.powers[pair][tap / 2 * 2]), w[tap], sums[tap % 2]);
      }
      Vector* both = y + 1 + (2 * pair);
      both_signs(pair, sums[0], sums[1], both);
      PROPFAN_UNROLLED for (int i = 0; i < 2; ++i) both[i] = hn::Div(both[i], splat(table.divisors[pair]));
    }
    y[points - 1] = w[Taps - 1];
  }

  static HWY_INLINE void output(const Vector* x, Vector* y) {
    y[0] = x[0];
    y[Size - 1] = x[points - 1];
    PROPFAN_UNROLLED for (int pair = 0; pair < pairs; ++pair) {
      const Vector* both = x + 1 + (2 * pair);
      const Vector parts[2] = {hn::Add(both[0], both[1]), hn::Sub(both[0], both[1])};
      y[0] = hn::Add(y[0], parts[0]);
      PROPFAN_UNROLLED for (int i = 1; i < Size; ++i) {
        const Vector power = splat(table.powers[pair][i]);
        y[i] = pair == 0 && i < Size - 1 ? hn::Mul(power, parts[i % 2]) : hn::MulAdd(power, parts[i % 2], y[i]);
      }
    }
  }
};

template <WinogradMethod Method>
struct Transforms {
  using Along = Line<Method.size, Method.taps>;
  static constexpr int axes = Method.axes;
  static constexpr int points = Method.points();

  /// Each pixel of a square has a part in one of the four corner places, of which a 4x4 tile's get over half of its
  /// energy. In a 2x2 tile equal pixels cancel there, so the places of sums count too.
  static constexpr bool is_watched(int place) {
    return axes == 2 && (place == 0 || place == points - 1 || (points == 4 && place == 1));
  }

  static float input(const float* const* pixels, Index channels, float* to, Index stride) {
    Vector total = splat(0);
    for (Index channel = 0; channel < channels; channel += lanes) {
      const Index at = whole_vector(channel, channels);
      Vector energy = splat(0);
      const auto read = [&](int row, int column) PROPFAN_INLINED {
        const Vector x = load(pixels[(row * points) + column] + at);
        if (axes == 1) energy = hn::MulAdd(x, x, energy);
        return x;
      };
      const auto write = [&](int row, int column, Vector x) PROPFAN_INLINED {
        store(x, to + (((row * points) + column) * stride) + at);
        if (is_watched(row) && is_watched(column)) energy = hn::MulAdd(x, x, energy);
      };
      transform_axes<axes, points, points, Along::input>(read, write);
      total = hn::Add(total, energy);
    }
    return (axes == 2 ? 2.0F : 1.0F) * hn::ReduceSum(floats, total);
  }

  static void weights(const float* const* taps, Index count, float* to, Index stride) {
    for (Index at = 0; at < count; at += lanes) {
      transform_axes<axes, Method.taps, points, Along::weights>(
          [&](int row, int column) PROPFAN_INLINED { return load(taps[(row * Method.taps) + column] + at); },
          [&](int row, int column, Vector x)
              PROPFAN_INLINED { store(x, to + (((row * points) + column) * stride) + at); });
    }
  }

  static void output(const float* from, Index stride, Index channels, const Destination& destination,
                     const TileResults& tile) {
    const Destination to = destination;
    const TileResults results = tile;
    const Limits limits(to.activation.clamp);
    for (Index channel = 0; channel < channels; channel += lanes) {
      const Index at = whole_vector(channel, channels);
      const Vector bias = to.bias != nullptr ? load(to.bias + at) : splat(0);
      const auto read = [&](int row, int column)
                            PROPFAN_INLINED { return load(from + (((row * points) + column) * stride) + at); };
      const auto write = [&](int row, int column, Vector x) PROPFAN_INLINED {
        if (row >= results.rows || column >= results.columns) return;
        const Index offset = (row * results.row_stride) + (column * results.column_stride) + at;
        x = hn::Add(x, bias);
        if (to.residual != nullptr) x = hn::Add(x, load(to.residual + offset));
        store(limits.clamp(x), to.data + offset);
      };
      transform_axes<axes, points, Method.size, Along::output>(read, write);
    }
    for (Index row = 0; to.activation.function != nullptr && row < results.rows; ++row) {
      to.activation.function(to.data + (row * results.row_stride), results.columns, channels, results.column_stride);
    }
  }
};

template <std::size_t... I>
constexpr std::array<WinogradRoutines, sizeof...(I)> list_routines(std::index_sequence<I...> /*indices*/) {
  return {{{.transform_input = Transforms<winograd_methods[I]>::input,
            .transform_output = Transforms<winograd_methods[I]>::output,
            .transform_weights = Transforms<winograd_methods[I]>::weights}...}};
}

}  // namespace

WinogradRoutines winograd_routines(std::size_t method) {
  return list_routines(std::make_index_sequence<winograd_methods.size()>()).at(method);
}

}  // namespace propfan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
propfan::cpu::WinogradRoutines propfan::cpu::choose_winograd_routines(Index lanes, const WinogradMethod& method) {
  return PROPFAN_FOR_LANES(lanes,
                           winograd_routines)(std::ranges::find(winograd_methods, method) - winograd_methods.begin());
}
#endif
