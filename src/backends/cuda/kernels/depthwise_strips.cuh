// Depthwise convolution with a tall window, channels last. A thread holds its channels' weights, and walks down a strip
// of the image. So it widens each weight once, and its loop is short enough for the instruction cache.
//
// Each line of the input reaches kernel_y lines of the result, whose sums move up by one in each step:
//
//   sums[0]              gets its last tap, and is stored
//   sums[k]              was sums[k + 1]
//   sums[kernel_y - 1]   starts from the bias
//
// The includer defines what depthwise.cuh needs. Operands are not `scaled`, groups have one channel, and stride_y and
// dilation_y are 1.
#include "depthwise_patch.cuh"

static_assert(!scaled && group_inputs == 1 && group_filters == 1 && stride_y == 1 && dilation_y == 1);

extern "C" __global__ void __launch_bounds__(128)
    depthwise(const DepthwiseParams p, Late<const Stored> late_input, Input<1, Stored> packed,
              Late<const BiasType::Stored> late_bias, Late<const ResidualType::Stored> late_residual,
              Late<const float> late_scale, Late<Result::Stored> late_out, Late<Reports> late_reports) {
  release_successor();
  const auto [patch, channel, out_x, first_y, image] = Patch(p);
  if (patch >= p.patches) return;
  const int end_y = min(first_y + p.patch_height, p.y.results);

  float weights[kernel_y][kernel_x][lanes];
#pragma unroll
  for (int tap = 0; tap < kernel_y * kernel_x; ++tap) {
    const Loaded weight = Loaded::load(packed.early() + tap * channels + channel);
#pragma unroll
    for (int i = 0; i < lanes; ++i) weights[tap / kernel_x][tap % kernel_x][i] = weight[i];
  }
  const Waited waited = await_predecessor();
  auto* bias = late_bias.after(waited);
  const Biases start = Biases::load(bias + channel, bias != nullptr);

  // Line `y` of the input finishes line `y + lag` of the result. Those above the image would add nothing.
  const int lag = p.y.padding - (kernel_y - 1);
  const int top = min(max(first_y - p.y.padding, 0), first_y - lag);
  const int bottom = min(end_y - lag, p.y.pixels);
  const int left = out_x * stride_x - p.x.padding;
  const Stored* from = late_input.after(waited) + ((image * p.y.pixels + top) * p.x.pixels + left) * channels + channel;
  int64 to = ((image * p.y.results + top + lag) * p.x.results + out_x) * channels + channel;

  // The next line is on its way while one is multiplied. What lies beside the image stays zero.
  Loaded next[span_x] = {};
  const auto fetch = [&](int y) {
    if (y >= 0 && y < bottom) {
#pragma unroll
      for (int dx = 0; dx < span_x; ++dx) {
        if (static_cast<unsigned>(left + dx) < p.x.pixels) next[dx] = Loaded::load(from + dx * channels);
      }
    }
    from += static_cast<int64>(p.x.pixels) * channels;
  };
  fetch(top);

  float sums[kernel_y][patch_width][lanes];
#pragma unroll
  for (int i = 0; i < kernel_y * patch_width * lanes; ++i)
    sums[i / lanes / patch_width][i / lanes % patch_width][i % lanes] = start[i % lanes];
  const auto earlier = [&](int k, int x, int i) {
    return k + 1 < kernel_y ? sums[(k + 1) % kernel_y][x][i] : start[i];
  };
  const auto store = [&](int y) {
    if (y + lag >= first_y) {
      float results[patch_width * lanes];
#pragma unroll
      for (int x = 0; x < patch_width; ++x) {
        const bool is_inside = out_x + x < p.x.results;
        const Added added = Added::load(late_residual.after(waited) + to + x * channels, has_residual && is_inside);
        float own[lanes];
#pragma unroll
        for (int i = 0; i < lanes; ++i) {
          own[i] = activate(has_residual ? sums[0][x][i] + added[i] : sums[0][x][i]);
          results[x * lanes + i] = is_inside ? own[i] : 0;
        }
        if (is_inside) store_elements<Type, lanes>(late_out.after(waited) + to + x * channels, own);
      }
      if (guarded) check_range(results, late_reports.after(waited), p.guard);
    }
    to += static_cast<int64>(p.x.results) * channels;
  };

  int y = top;
#pragma unroll 1
  for (; y < bottom; ++y) {
    float pixels[span_x][lanes];
#pragma unroll
    for (int i = 0; i < span_x * lanes; ++i) pixels[i / lanes][i % lanes] = next[i / lanes][i % lanes];
    fetch(y + 1);
#pragma unroll
    for (int k = 0; k < kernel_y; ++k) {
#pragma unroll
      for (int tap = 0; tap < kernel_x; ++tap) {
#pragma unroll
        for (int i = 0; i < patch_width * lanes; ++i) {
          const int x = i / lanes;
          float& sum = sums[k][x][i % lanes];
          sum = fmaf(pixels[x * stride_x + tap * dilation_x][i % lanes], weights[kernel_y - 1 - k][tap][i % lanes],
                     tap == 0 ? earlier(k, x, i % lanes) : sum);
        }
      }
    }
    store(y);
  }
  // Below the image, the sums only move.
#pragma unroll 1
  for (; y + lag < end_y; ++y) {
#pragma unroll
    for (int i = 0; i < kernel_y * patch_width * lanes; ++i) {
      const int k = i / lanes / patch_width;
      sums[k][i / lanes % patch_width][i % lanes] = earlier(k, i / lanes % patch_width, i % lanes);
    }
    store(y);
  }
}
