// Fourier transforms as products with matrices of roots of unity, and the mel filter bank.
#include <cmath>
#include <numbers>

#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

struct Complex {
  Expr real;
  Expr imaginary;  // null for 0

  template <class Function>
  Complex each(const Function& function) const {
    return {function(real), imaginary ? function(imaginary) : Expr{}};
  }
};

Complex to_complex(const Call& call) {
  const std::int64_t parts = call.static_size(0, -1);
  if (parts != 1 && parts != 2) invalid("the last axis has size {}; expected 1 for real or 2 for complex data", parts);
  const Expr x = widen(call.input(0));
  return {take(x, -1, 0), parts == 2 ? take(x, -1, 1) : Expr{}};
}

/// The complex product, where `times` is that of real tensors.
Complex multiply(const Complex& a, const Complex& b, Expr (*times)(Expr, Expr)) {
  if (!a.imaginary) return {times(a.real, b.real), times(a.real, b.imaginary)};
  return {times(a.real, b.real) - times(a.imaginary, b.imaginary),
          times(a.real, b.imaginary) + times(a.imaginary, b.real)};
}

/// [rows, columns] with exp(sign * 2 pi i * row * column / length), in the type of `like`.
Complex roots(Expr like, const Dim& rows, const Dim& columns, const Dim& length, double sign) {
  ir::Graph& graph = like.graph();
  const Expr turns = map(Scalar::mod, iota_along(graph, rows, 0, 2) * iota(graph, columns), dim_scalar(graph, length));
  const Expr angles =
      cast(turns, DataType::float64) * (sign * 2 * std::numbers::pi) / dim_scalar(graph, length, DataType::float64);
  return {cast(map(Scalar::cos, angles), like.element()), cast(map(Scalar::sin, angles), like.element())};
}

/// The factor of a long, constant length that is nearest its square root; 1 if one product is better.
std::int64_t split_factor(const Dim& length) {
  constexpr std::int64_t longest_direct = 512;
  if (!length.is_constant() || length.constant() <= longest_direct) return 1;
  auto factor = static_cast<std::int64_t>(std::sqrt(static_cast<double>(length.constant())));
  while (length.constant() % factor != 0) --factor;
  return factor;
}

/// The first `bins` frequencies of the last axis, which is cut or padded with zeros to `length`.
Complex transform(Complex x, const Dim& length, const Dim& bins, double sign) {
  const Dim samples = min(x.real.dim(-1), length);
  x = x.each([&](Expr part) { return slice_axis(part, -1, 0, samples); });
  const std::int64_t columns = split_factor(length);
  if (columns == 1) return multiply(x, roots(x.real, samples, bins, length, sign), ir::matmul);

  // Cooley and Tukey: with the samples as a matrix, transform its columns, turn each element, and transform its rows.
  const Dim rows = floor_div(length, columns);
  const Dims batch = dims_between(x.real, 0, x.real.rank() - 1);
  const auto flip = [](Expr part) { return move_axis(part, -1, -2); };
  x = x.each([&](Expr part) {
    const Dims none(batch.size(), 0);
    return flip(
        reshape(pad(part, joined(none, {0}), joined(none, {length - samples})), joined(batch, {rows, columns})));
  });
  x = multiply(transform(x, rows, rows, sign), roots(x.real, columns, rows, length, sign), ir::operator*);
  return transform(x.each(flip), columns, columns, sign).each([&](Expr part) {
    return slice_axis(reshape(flip(part), joined(batch, {length})), -1, 0, bins);
  });
}

Dim one_sided(const Dim& length) { return floor_div(length, 2) + 1; }

/// The real signal whose spectrum starts with `x` and is conjugate-symmetric, times its length.
Expr from_one_side(Complex x, const Dim& length) {
  ir::Graph& graph = x.real.graph();
  const Dim bins = min(x.real.dim(-1), one_sided(length));
  const Expr is_own_mirror = map(Scalar::equal, map(Scalar::mod, iota(graph, bins) * 2, dim_scalar(graph, length)), 0);
  const Expr copies = select(is_own_mirror, scalar_like(x.real, 1), scalar_like(x.real, 2));
  return transform(x.each([&](Expr part) { return slice_axis(part, -1, 0, bins) * copies; }), length, length, 1).real;
}

Expr dft(Call& call) {
  const Expr input = call.input(0);
  const std::int64_t stated = call.opset() < 20 ? call.integer("axis", 1) : call.has_input(2) ? call.static_int(2) : -2;
  const int axis = ir::normalise_axis(stated, input.rank());
  if (axis == input.rank() - 1) invalid("the last axis holds real and imaginary parts, and cannot be transformed");
  const bool inverse = call.flag("inverse");
  const bool onesided = call.flag("onesided");
  const Dim length = call.has_input(1)     ? size_input(call, 1)
                     : inverse && onesided ? 2 * input.dim(axis) - 2
                                           : input.dim(axis);
  call.require(less(0, length), "the length of the transform is {}; expected at least 1", {length});

  const Complex x = to_complex(call).each([&](Expr part) { return move_axis(part, axis, -1); });
  Expr result;
  if (inverse && onesided) {
    result = unsqueeze(from_one_side(x, length), -1);
  } else {
    const Complex spectrum = transform(x, length, onesided ? one_sided(length) : length, inverse ? 1 : -1);
    result = stack({spectrum.real, spectrum.imaginary}, -1);
  }
  if (inverse) result = result / dim_scalar(call.graph(), length, result.element());
  return cast(move_axis(result, -2, axis), input.element());
}

Expr stft(Call& call) {
  ir::Graph& graph = call.graph();
  // Exporters leave out a real signal's last axis.
  const bool is_bare = call.input(0).rank() == 2;
  const Expr input = is_bare ? call.input(0) : call.input(0, 3);
  const Dim step = size_input(call, 1);
  const Dim length = call.has_input(2)   ? call.input(2, 1).dim(0)
                     : call.has_input(3) ? size_input(call, 3)
                                         : input.dim(1);
  if (call.has_input(2) && call.has_input(3)) with_shape(call, call.input(2), {size_input(call, 3)}, "window");
  call.require(less(0, step) * less(0, length) * less_equal(length, input.dim(1)),
               "frames of length {} at steps of {} do not fit a signal of length {}", {length, step, input.dim(1)});
  const Expr starts = iota_along(graph, floor_div(input.dim(1) - length, step) + 1, 0, 2) * dim_scalar(graph, step);
  const Complex signal = is_bare ? Complex{widen(input), {}} : to_complex(call);
  const Complex frames = signal.each([&](Expr part) {
    const Expr samples = gather(part, starts + iota(graph, length), 1);
    return call.has_input(2) ? samples * widen(call.input(2)) : samples;
  });
  const Complex spectrum = transform(frames, length, call.flag("onesided", true) ? one_sided(length) : length, -1);
  return cast(stack({spectrum.real, spectrum.imaginary}, -1), input.element());
}

Expr mel_weight_matrix(Call& call) {
  ir::Graph& graph = call.graph();
  const auto real = [&](std::size_t index) { return cast(call.scalar_input(index), DataType::float64); };
  const Dim bands = size_input(call, 0);
  // Up to a factor that cancels, the mel scale is the logarithm of 1 + hertz / 700.
  const Expr low = map(Scalar::log, 1 + real(3) / 700);
  const Expr step = (map(Scalar::log, 1 + real(4) / 700) - low) / (real(0) + 2);
  const Expr hertz = 700 * map(Scalar::expm1, low + iota(graph, bands + 2, DataType::float64) * step);
  const Expr edges = map(Scalar::floor, (real(1) + 1) * hertz / real(2));
  const Expr left = slice_axis(edges, 0, 0, bands), peak = slice_axis(edges, 0, 1, bands);
  const Expr right = slice_axis(edges, 0, 2, bands);
  const Expr bin = iota_along(graph, one_sided(size_input(call, 1)), 0, 2, DataType::float64);
  const Expr slopes = select(bin < peak, (bin - left) / map(Scalar::max, peak - left, 1),
                             (right - bin) / map(Scalar::max, right - peak, 1));
  const Expr weights = select(map(Scalar::equal, bin, peak), scalar_like(bin, 1), map(Scalar::relu, slopes));
  return cast(weights, call.data_type("output_datatype", DataType::float32));
}

const Family family("Signals", [](Registry& registry) {
  constexpr const char* note = "takes quadratic time if the length is prime or known only at run time";
  registry.add("DFT", 17, dft).note = note;
  registry.add("MelWeightMatrix", 17, mel_weight_matrix);
  registry.add("STFT", 17, stft).note = note;
});

}  // namespace
}  // namespace propfan::onnx
