// Depthwise convolution, a row of the result at a time, vectorised over channels.
#include "backends/cpu/conv.h"
#include "backends/cpu/weights.h"

namespace propfan::cpu {
namespace {

/// From [channels, taps] to [taps, channels].
void pack(const Routines& simd, const float* weights, Index channels, Index taps, float* to) {
  simd.transpose(weights, taps, to, channels, channels, taps);
}

void run_row(const Routines& simd, const Geometry& geometry, Index index, Index channel, Index count,
             const float* input, const float* weights, const Destination& to) {
  const Index channels = geometry.input_channels;
  const Index height = geometry.input[0];
  const Index row_floats = geometry.input[1] * channels;
  const Index dilation = geometry.dilations[0];
  const Index top = index % geometry.output[0] * geometry.strides[0] - geometry.before[0];
  const Index first = divide_up(std::max<Index>(-top, 0), dilation);
  const Index end = std::min(geometry.kernel[0], divide_up(height - top, dilation));
  simd.depthwise({
      .input = input + (index / geometry.output[0] * height + top + first * dilation) * row_floats + channel,
      .weights = weights + first * geometry.kernel[1] * channels + channel,
      .rows = end - first,
      .row_stride = dilation * row_floats,
      .taps = geometry.kernel[1],
      .stride = geometry.strides[1],
      .dilation = geometry.dilations[1],
      .before = geometry.before[1],
      .input_width = geometry.input[1],
      .output_width = geometry.output[1],
      .channels = channels,
      .count = count,
      .to = to.at(index * geometry.output[1] * channels, channel),
  });
}

LaunchPtr plan_depthwise(const Resources& resources, const ir::Node& node, SymbolValues symbols, const float* packed) {
  const Routines& simd = resources.simd;
  const Geometry geometry(node, symbols, 2);
  const Index channels = geometry.input_channels;
  const Index taps = geometry.kernel[0] * geometry.kernel[1];
  // Bands of channels keep the rows that windows share in the cache, and give small images enough tasks.
  const Index rows = geometry.batch * geometry.output[0];
  const Index lines = std::max<Index>(channels / line_floats, 1);
  const Index bands =
      std::max(divide_up(lines, 24), std::min(divide_up(Index{4} * resources.threads, rows), lines / 4));
  const Split split(resources, bands * rows,
                    static_cast<double>(geometry.output[1] * divide_up(channels / bands, simd.lanes) * (taps + 8)) / 4);
  const Activation activation = find_activation(simd, node);
  return make_launch(
      [=, &simd](const Arguments& arguments) {
        if (packed == nullptr) pack(simd, floats(arguments, 1), channels, taps, workspace_floats(arguments));
        const float* weights = packed != nullptr ? packed : workspace_floats(arguments);
        split.run([&](Index begin, Index end, int /*slot*/) {
          for (Index item = begin; item < end; ++item) {
            const Index band = item / rows;
            const Index first = lines * band / bands * line_floats;
            const Index last = band + 1 == bands ? channels : lines * (band + 1) / bands * line_floats;
            run_row(simd, geometry, item % rows, first, last - first, floats(arguments, 0), weights,
                    destination(arguments, activation));
          }
        });
      },
      packed != nullptr ? 0 : taps * channels * float_bytes);
}

}  // namespace

bool is_depthwise(const ir::Node& node) {
  const ir::Expr weights = node.input(1);
  const Index groups = node.attributes.integer("groups");
  return groups > 1 && weights.rank() <= 4 && weights.dim(0) == groups && weights.dim(-1) == 1;
}

KernelPtr make_depthwise(const Resources& resources, const ir::Node& node) {
  Packed packed;
  if (const float* weights = constant_floats(node.input(1))) {
    const Shape shape = shape_of(node.input(1), {});
    const Index taps = count_of(shape, 1, shape.size());
    packed = resources.weights.get(weights, text("depthwise {} {}", shape[0], taps), shape[0] * taps,
                                   [&](float* to) { pack(resources.simd, weights, shape[0], taps, to); });
  }
  const auto plan = [&resources, &node, packed](SymbolValues symbols) {
    return plan_depthwise(resources, node, symbols, packed.get());
  };
  return make_kernel("depthwise", plan, packed != nullptr);
}

}  // namespace propfan::cpu
