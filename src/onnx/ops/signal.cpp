// DFT, STFT and the mel filter bank.
#include "onnx/ops/fourier.h"

namespace propfan::onnx {
namespace {

Complex to_complex(const Call& call) {
  const std::int64_t parts = call.static_size(0, -1);
  if (parts != 1 && parts != 2) invalid("the last axis has size {}; expected 1 for real or 2 for complex data", parts);
  const Expr x = widen(call.input(0));
  return {take(x, -1, 0), parts == 2 ? take(x, -1, 1) : Expr{}};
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
  registry.add("DFT", 17, dft);
  registry.add("MelWeightMatrix", 17, mel_weight_matrix);
  registry.add("STFT", 17, stft);
});

}  // namespace
}  // namespace propfan::onnx
