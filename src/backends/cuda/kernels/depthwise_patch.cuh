// The work of one thread in depthwise.cuh and depthwise_strips.cuh: a patch of an image, for a few adjacent channels.
#pragma once

#include "depthwise_params.cuh"

using Stored = Type::Stored;
using Loaded = Elements<Type, lanes>;
using Added = Elements<ResidualType, lanes>;
using Biases = Elements<BiasType, lanes>;

/// The pixels of the input that a line of a patch reads.
constexpr int span_x = (patch_width - 1) * stride_x + (kernel_x - 1) * dilation_x + 1;

struct Patch {
  INLINE explicit Patch(const DepthwiseParams& p) {
    const int64 thread = static_cast<int64>(block_index(p.backwards)) * 128 + threadIdx.x;
    number = thread / (channels / lanes);
    channel = thread % (channels / lanes) * lanes;
    const int line = quotient(number, p.x.by_patches);
    const int rest = quotient(line, p.y.by_patches);
    x = (number - line * p.x.patches) * patch_width;
    y = (line - rest * p.y.patches) * p.patch_height;
    image = rest;
  }

  int number;
  int channel;
  int x;  // in the result
  int y;
  int64 image;
};
