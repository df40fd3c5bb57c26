// A short transform is one product. A long one is split by its factors, or is a convolution whose length has some.
#include "onnx/ops/fourier.h"

#include <cmath>
#include <numbers>

namespace propfan::onnx {
namespace {

constexpr std::int64_t longest_direct = 512;

/// The complex product, where `times` is that of real tensors.
Complex multiply(const Complex& a, const Complex& b, Expr (*times)(Expr, Expr)) {
  if (!a.imaginary) return {times(a.real, b.real), times(a.real, b.imaginary)};
  return {times(a.real, b.real) - times(a.imaginary, b.imaginary),
          times(a.real, b.imaginary) + times(a.imaginary, b.real)};
}

/// exp(sign * 2 pi i * turns / period) for int64 `turns` below the period, in the type of `like`.
Complex phasor(Expr like, Expr turns, const Dim& period, double sign) {
  const Expr angles =
      cast(turns, DataType::float64) * (2 * std::numbers::pi) / dim_scalar(like.graph(), period, DataType::float64);
  return {cast(map(Scalar::cos, angles), like.element()), cast(map(Scalar::sin, angles), like.element()) * sign};
}

/// [rows, columns] with exp(sign * 2 pi i * row * column / length). Each of the `length` roots is computed once.
Complex roots(Expr like, const Dim& rows, const Dim& columns, const Dim& length, double sign) {
  ir::Graph& graph = like.graph();
  const Expr turns = map(Scalar::mod, iota_along(graph, rows, 0, 2) * iota(graph, columns), dim_scalar(graph, length));
  return phasor(like, iota(graph, length), length, sign).each([&](Expr part) { return gather(part, turns, 0); });
}

/// Cuts the last axis, or pads it with zeros.
Complex resized(const Complex& x, const Dim& size) {
  return x.each([&](Expr part) {
    const Dims none(part.rank() - 1, 0);
    const Dim kept = min(part.dim(-1), size);
    return pad(slice_axis(part, -1, 0, kept), joined(none, {0}), joined(none, {size - kept}));
  });
}

Complex first_of(const Complex& x, const Dim& count) {
  return x.each([&](Expr part) { return slice_axis(part, -1, 0, count); });
}

Complex by_one_product(const Complex& x, const Dim& length, const Dim& bins, double sign) {
  return multiply(x, roots(x.real, x.real.dim(-1), bins, length, sign), ir::matmul);
}

/// Cooley and Tukey: with the samples as a matrix, transform its columns, turn each element, and transform its rows.
/// The last axis is the product of the factors.
Complex by_factors(Complex x, std::span<const Dim> factors, double sign) {
  const Dim &rows = factors[0], length = product(factors), columns = product(factors.subspan(1));
  if (factors.size() == 1) return by_one_product(x, length, length, sign);
  const Dims batch = dims_between(x.real, 0, x.real.rank() - 1);
  const auto flip = [](Expr part) { return move_axis(part, -1, -2); };
  x = x.each([&](Expr part) { return flip(reshape(part, joined(batch, {rows, columns}))); });
  x = multiply(by_one_product(x, rows, rows, sign), roots(x.real, columns, rows, length, sign), ir::operator*);
  return by_factors(x.each(flip), factors.subspan(1), sign).each([&](Expr part) {
    return reshape(flip(part), joined(batch, {length}));
  });
}

/// Factors of `length` that are each short enough for one product; none if it has a prime factor that is not.
Dims short_factors(std::int64_t length) {
  if (length <= longest_direct) return {length};
  auto factor = static_cast<std::int64_t>(std::sqrt(static_cast<double>(length)));
  while (length % factor != 0) --factor;
  if (factor == 1) return {};
  const Dims first = short_factors(length / factor), second = short_factors(factor);
  return first.empty() || second.empty() ? Dims{} : joined(first, second);
}

/// Factors whose product is from `least` to twice that. The last takes the rest: it is 256 for 2^24.
Dims covering_factors(Dim least) {
  Dims factors;
  for (const std::int64_t most : {32, 32, 64}) {
    factors.push_back(min(least, most));
    least = ceil_div(least, most);
  }
  factors.push_back(least);
  std::erase(factors, Dim(1));
  return factors.empty() ? Dims{1} : factors;
}

/// Bluestein: since 2jk = j² + k² - (k - j)², the transform is a convolution with a chirp, between two products with
/// its conjugate. Any cyclic convolution of at least samples + bins - 1 points holds that one.
Complex by_convolution(const Complex& x, const Dim& length, const Dim& bins, double sign) {
  ir::Graph& graph = x.real.graph();
  const Dim& samples = x.real.dim(-1);
  const Dims factors = covering_factors(max(samples + bins - 1, max(bins, 1)));
  const Dim points = product(factors), reach = max(samples, bins);
  const Expr place = iota(graph, reach);
  const Complex chirp =
      phasor(x.real, map(Scalar::mod, place * place, dim_scalar(graph, 2 * length)), 2 * length, sign);

  // Distances k - j below 0 lie at the end. No wanted bin reads the points between those and the others.
  const Expr point = iota(graph, points);
  const Expr distance = select(point < dim_scalar(graph, bins), point, dim_scalar(graph, points) - point);
  const Complex filter = resized({chirp.real, -chirp.imaginary}, reach + 1).each([&](Expr part) {
    return gather(part, map(Scalar::min, distance, dim_scalar(graph, reach)), 0);
  });
  const Complex response =
      by_factors(filter, factors, -1).each([&](Expr part) { return part / dim_scalar(graph, points, part.element()); });

  const Complex spectrum =
      by_factors(resized(multiply(x, first_of(chirp, samples), ir::operator*), points), factors, -1);
  const Complex sums = by_factors(multiply(spectrum, response, ir::operator*), factors, 1);
  return multiply(first_of(sums, bins), first_of(chirp, bins), ir::operator*);
}

}  // namespace

Complex transform(Complex x, const Dim& length, const Dim& bins, double sign) {
  const Dim samples = min(x.real.dim(-1), length);
  x = first_of(x, samples);
  const Dim is_short = less_equal(length, longest_direct);
  if (is_short == 1) return by_one_product(x, length, bins, sign);
  if (const Dims factors = length.is_constant() ? short_factors(length.constant()) : Dims{}; !factors.empty()) {
    return first_of(by_factors(resized(x, length), factors, sign), bins);
  }
  if (is_short == 0) return by_convolution(x, length, bins, sign);

  // The length shows at run time. Each way is in the graph, and the one that does not suit it gets no samples or bins.
  const auto if_short = [&](const Dim& size) { return select(is_short, size, 0); };
  const auto if_long = [&](const Dim& size) { return select(is_short, 0, size); };
  const Complex direct = by_one_product(first_of(x, if_short(samples)), if_short(length), if_short(bins), sign);
  const Complex convolved = by_convolution(first_of(x, if_long(samples)), length, if_long(bins), sign);
  const auto either = [&](Expr Complex::* part) {
    return reshape(ir::concat({direct.*part, convolved.*part}, -1),
                   joined(dims_between(x.real, 0, x.real.rank() - 1), {bins}));
  };
  return {either(&Complex::real), either(&Complex::imaginary)};
}

}  // namespace propfan::onnx
