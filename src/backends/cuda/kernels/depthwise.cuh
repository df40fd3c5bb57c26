// Depthwise convolution, and that in groups of a few channels, channels last. A thread computes a patch of pixels for a
// few adjacent channels, so that it loads and widens each input once for all the outputs that use it.
//
// The includer defines Input, the operands' Type, BiasType, ResidualType, Result, what apply_terms.cuh
// needs, and the constants channels (of the result), lanes (those for each thread), group_inputs and group_filters (the
// channels of a group, before and after; the latter and lanes are multiples, one of the other), patch_width,
// patch_height, guarded, and for x and y the kernel_, stride_ and dilation_.
#include "apply_terms.cuh"
#include "depthwise_patch.cuh"

constexpr int input_channels = channels / group_filters * group_inputs;
constexpr int input_lanes = (lanes > group_filters ? lanes / group_filters : 1) * group_inputs;
constexpr int taps = kernel_x * kernel_y * group_inputs;

constexpr int span_y = (patch_height - 1) * stride_y + (kernel_y - 1) * dilation_y + 1;

extern "C" __global__ void __launch_bounds__(128)
    depthwise(const DepthwiseParams p, Late<const Stored> late_input, Input<1, Stored> packed,
              Late<const BiasType::Stored> late_bias, Late<const ResidualType::Stored> late_residual,
              Late<const float> late_scale, Late<Result::Stored> late_out, Late<Reports> late_reports) {
  release_successor();
  const auto [patch, channel, out_x, out_y, image] = Patch(p);
  if (patch >= p.patches) return;

  const Stored* const weights = packed.early();
  // Small kernels' weights are fetched while the predecessor runs.
  constexpr bool holds_weights = taps * lanes * sizeof(Stored) <= 256;
  Loaded held[holds_weights ? taps : 1];
  if constexpr (holds_weights) {
#pragma unroll
    for (int tap = 0; tap < taps; ++tap) held[tap] = Loaded::load(weights + tap * channels + channel);
  }
  const Waited waited = await_predecessor();
  auto* input = late_input.after(waited);
  auto* bias = late_bias.after(waited);
  auto* residual = late_residual.after(waited);
  auto* out = late_out.after(waited);

  float sums[patch_height][patch_width][lanes];
  const Biases start = Biases::load(bias + channel, bias != nullptr);
  const auto factors = Elements<types::float32, lanes>::load(late_scale.after(waited) + channel, scaled);
#pragma unroll
  for (int i = 0; i < patch_height * patch_width * lanes; ++i) {
    sums[i / lanes / patch_width][i / lanes % patch_width][i % lanes] = scaled ? 0 : start[i % lanes];
  }

  const int left = out_x * stride_x - p.x.padding;
  const int top = out_y * stride_y - p.y.padding;
#pragma unroll
  for (int dy = 0; dy < span_y; ++dy) {
    const bool has_line = static_cast<unsigned>(top + dy) < p.y.pixels;
    const Stored* from = input + ((image * p.y.pixels + top + dy) * p.x.pixels + left) * input_channels +
                         channel / group_filters * group_inputs;
    float pixels[span_x][input_lanes];
#pragma unroll
    for (int dx = 0; dx < span_x; ++dx) {
      const auto loaded = Elements<Type, input_lanes>::load(from + dx * input_channels,
                                                            has_line && static_cast<unsigned>(left + dx) < p.x.pixels);
#pragma unroll
      for (int i = 0; i < input_lanes; ++i) pixels[dx][i] = loaded[i];
    }
#pragma unroll
    for (int y = 0; y < patch_height; ++y) {
      const int reach = dy - y * stride_y;
      if (reach < 0 || reach % dilation_y != 0 || reach / dilation_y >= kernel_y) continue;
#pragma unroll
      for (int in_row = 0; in_row < kernel_x * group_inputs; ++in_row) {
        const int tap_x = in_row / group_inputs;
        const int tap = reach / dilation_y * kernel_x * group_inputs + in_row;
        const Loaded weight =
            holds_weights ? held[holds_weights ? tap : 0] : Loaded::load(weights + tap * channels + channel);
#pragma unroll
        for (int i = 0; i < patch_width * lanes; ++i) {
          const int source = i % lanes / group_filters * group_inputs + in_row % group_inputs;
          sums[y][i / lanes][i % lanes] +=
              pixels[i / lanes * stride_x + tap_x * dilation_x][source] * weight[i % lanes];
        }
      }
    }
  }

#pragma unroll
  for (int y = 0; y < patch_height; ++y) {
    const int64 first = ((image * p.y.results + out_y + y) * p.x.results + out_x) * channels + channel;
#pragma unroll
    for (int x = 0; x < patch_width; ++x) {
      if (out_y + y >= p.y.results || out_x + x >= p.x.results) continue;
      const Added added = Added::load(residual + first + x * channels, has_residual);
#pragma unroll
      for (int i = 0; i < lanes; ++i) {
        float& value = sums[y][x][i];
        if (scaled) value = fmaf(value, factors[i], start[i]);
        value = apply_terms(value, added[i], p.terms);
      }
      if (guarded) check_range(sums[y][x], late_reports.after(waited), p.guard);
      store_rounded<Result, lanes>(out + first + x * channels, sums[y][x]);
    }
  }
}
