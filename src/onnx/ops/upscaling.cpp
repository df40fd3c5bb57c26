// Operators that trade channels for pixels: transposed convolution, and the block rearrangements.
#include "onnx/ops/operands.h"

namespace propfan::onnx {
namespace {

/// Turns the padding attributes into what is cropped from the full result; negative amounts add zeros.
ir::Sliding read_crops(Call& call, const Dims& sizes, const Ints& kernel) {
  ir::Sliding sliding = read_sliding(call, sizes, kernel);
  const std::string auto_pad = call.text("auto_pad", "NOTSET");
  const Ints extra = call.ints("output_padding", Ints(kernel.size(), 0));
  Ints stated = call.ints("output_shape", {});
  if (stated.size() == kernel.size() + 2) stated.erase(stated.begin(), stated.begin() + 2);
  if (extra.size() != kernel.size() || (!stated.empty() && stated.size() != kernel.size())) {
    invalid("output_padding and output_shape need one size for each of the {} spatial axes", kernel.size());
  }
  for (std::size_t axis = 0; axis < kernel.size(); ++axis) {
    if (stated.empty() && !auto_pad.starts_with("SAME")) {
      sliding.after[axis] = sliding.after[axis] - extra[axis];
      continue;
    }
    const Dim full = (sizes[axis] - 1) * sliding.strides[axis] + (kernel[axis] - 1) * sliding.dilations[axis] + 1;
    const Dim excess = full - (stated.empty() ? sizes[axis] * sliding.strides[axis] : Dim(stated[axis]));
    const Dim total = max(excess + extra[axis], 0);
    sliding.before[axis] = auto_pad == "SAME_UPPER" ? floor_div(total, 2) : ceil_div(total, 2);
    sliding.after[axis] = excess - sliding.before[axis];
  }
  return sliding;
}

Expr transposed_convolution(Call& call) {
  const Expr x = channels_last(call.input(0));
  const Expr stored = call.input(1, x.rank());
  const Ints kernel = read_kernel(call, 1);
  const std::int64_t groups = positive_integer(call, "group", 1);
  const Dim inputs = divide_evenly(call, stored.dim(0), groups, "the number of input channels");
  const Dim outputs = stored.dim(1) * groups;
  const Expr grouped = move_axis(reshape(stored, {groups, inputs, stored.dim(1), element_count(kernel)}), 1, -1);
  const Expr weights = reshape(grouped, joined(joined({outputs}, to_dims(kernel)), {inputs}));
  Expr result = conv_transpose(x, weights, read_crops(call, dims_between(x, 1, x.rank() - 1), kernel), groups);
  if (call.has_input(2)) result = result + with_shape(call, call.input(2), {outputs}, "B");
  return channels_first(result);
}

Expr depth_to_space(Call& call) {
  const Expr x = call.input(0, 4);
  const Dim block = positive_integer(call, "blocksize");
  const Dim &batch = x.dim(0), &height = x.dim(2), &width = x.dim(3);
  const Dim channels = divide_evenly(call, x.dim(1), block * block, "the number of channels");
  const Expr moved = call.choice("mode", {"DCR", "CRD"}) == "DCR"
                         ? transpose(reshape(x, {batch, block, block, channels, height, width}), {0, 3, 4, 1, 5, 2})
                         : transpose(reshape(x, {batch, channels, block, block, height, width}), {0, 1, 4, 2, 5, 3});
  return reshape(moved, {batch, channels, height * block, width * block});
}

Expr space_to_depth(Call& call) {
  const Expr x = call.input(0, 4);
  const Dim block = positive_integer(call, "blocksize");
  const Dim height = divide_evenly(call, x.dim(2), block, "the height");
  const Dim width = divide_evenly(call, x.dim(3), block, "the width");
  const Expr blocks = reshape(x, {x.dim(0), x.dim(1), height, block, width, block});
  return reshape(transpose(blocks, {0, 3, 5, 1, 2, 4}), {x.dim(0), x.dim(1) * block * block, height, width});
}

const Family family("Upscaling", [](Registry& registry) {
  registry.add("ConvTranspose", 1, transposed_convolution);
  registry.add("DepthToSpace", 1, depth_to_space);
  registry.add("SpaceToDepth", 1, space_to_depth);
});

}  // namespace
}  // namespace propfan::onnx
