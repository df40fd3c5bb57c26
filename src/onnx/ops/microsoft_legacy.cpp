// Operators that ONNX has dropped or took up later, and that ONNX Runtime still runs under their first names.
#include "core/types.h"
#include "onnx/ops/microsoft.h"

namespace propfan::onnx {
namespace {

Expr affine(Call& call) { return call.input(0) * call.real("alpha", 1) + call.real("beta", 0); }

Expr scale(Call& call) { return call.input(0) * call.real("scale", 1); }

Expr scaled_tanh(Call& call) { return map(Scalar::tanh, call.input(0) * call.real("beta")) * call.real("alpha"); }

Expr parametric_softplus(Call& call) {
  return map(Scalar::softplus, call.input(0) * call.real("beta")) * call.real("alpha");
}

Expr image_scaler(Call& call) {
  const Expr x = call.input(0, 4);
  const std::vector<double> numbers = call.reals("bias");
  const Expr scaled = x * call.real("scale", 1);
  if (numbers.empty()) return scaled;
  const Expr bias = constant(call.graph(), make_tensor(x.element(), {std::ssize(numbers)}, numbers));
  return scaled + along_axis(with_shape(call, bias, {x.dim(1)}, "bias"), 1, 4);
}

Expr crop(Call& call) {
  const Expr x = call.input(0, 4);
  const Ints border = call.ints("border");
  const Ints sizes = call.ints("scale", {});
  if (border.size() != 4 || (!sizes.empty() && sizes.size() != 2))
    invalid("expected 4 values in border, and 2 in scale");
  const Dim left = border[0], top = border[1];
  const Dim height = sizes.empty() ? x.dim(2) - top - border[3] : sizes[0];
  const Dim width = sizes.empty() ? x.dim(3) - left - border[2] : sizes[1];
  const auto fits = [](const Dim& start, const Dim& size, const Dim& whole) {
    return less_equal(0, start) * less_equal(0, size) * less_equal(start + size, whole);
  };
  call.require(fits(top, height, x.dim(2)) * fits(left, width, x.dim(3)), "the crop does not fit an image of {} by {}",
               {x.dim(2), x.dim(3)});
  return slice_axis(slice_axis(x, 2, top, height), 3, left, width);
}

Expr dynamic_slice(Call& call) {
  return lower_as(call, "Slice", {call.input(0), call.input(1), call.input(2), call.optional_input(3)});
}

Expr grid_sample(Call& call) {
  return lower_as(call, "GridSample", {call.input(0), call.input(1)},
                  take_attributes(call, {"align_corners", "mode", "padding_mode"}), 16);
}

Expr trilu(Call& call) {
  return lower_as(call, "Trilu", {call.input(0), call.optional_input(1)}, take_attributes(call, {"upper"}));
}

/// A file that was saved from a session on a GPU has these around the nodes that ran on the host.
Expr copy(Call& call) { return call.input(0); }

const Family family("Kept by ONNX Runtime", [](Registry& registry) {
  registry.add("Affine", 1, with_inputs<1, affine>);
  registry.add("Crop", 1, with_inputs<1, crop>);
  registry.add("DynamicSlice", 1, with_inputs<4, dynamic_slice>);
  registry.add("ImageScaler", 1, with_inputs<1, image_scaler>);
  registry.add("MemcpyFromHost", 1, with_inputs<1, copy>);
  registry.add("MemcpyToHost", 1, with_inputs<1, copy>);
  registry.add("ParametricSoftplus", 1, with_inputs<1, parametric_softplus>);
  registry.add("Scale", 1, with_inputs<1, scale>);
  registry.add("ScaledTanh", 1, with_inputs<1, scaled_tanh>);
  registry.add("com.microsoft.GridSample", 1, with_inputs<2, grid_sample>);
  registry.add("com.microsoft.Trilu", 1, with_inputs<2, trilu>);
});

}  // namespace
}  // namespace propfan::onnx
