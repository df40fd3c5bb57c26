// The sizes of one launch of a depthwise convolution. The host includes this too.
#pragma once

#ifndef __CUDACC_RTC__
#include "backends/cuda/kernels/code_terms.cuh"
#include "backends/cuda/kernels/divisor.cuh"
#endif

struct DepthwiseParams {
  struct Axis {
    int pixels = 0;
    int results = 0;
    int padding = 0;  // before the first pixel
    int patches = 0;
    Divisor by_patches;
  };

  Axis x;
  Axis y;
  int patches = 0;  // of all images
  int patch_height = 0;
  int backwards = 0;
  CodeTerms terms;
  int guard = 0;  // the number by which an overflow is reported
};
