// The sizes of one launch of hopper_product.cuh. The host includes this too.
#pragma once

struct ProductParams {
  /// One spatial axis of a convolution.
  struct Axis {
    int positions = 1;  // of windows
    int taps = 1;       // that are fetched one by one
    int stride = 1;
    int padding = 0;  // before the first pixel
    int dilation = 1;
  };

  int height = 0;  // rows of the result
  int width = 0;   // columns of the weights
  int packed_width = 0;
  int group_width = 0;
  int packed_group_width = 0;
  int group_channels = 0;
  int depth = 0;  // stages for each tile
  int depth_per_tap = 1;
  int is_image = 0;
  Axis x;
  Axis y;
  Axis z;
  int line_width = 1;  // with a halo, only so many of x's positions are results

  int stages = 0;
  int split = 1;  // blocks of a cluster that share the depth of one tile (split-K)
  int pair = 1;   // 2 if a cluster shares the weights of two tiles by multicast
  int tiles_down = 0;
  int tiles_across = 0;
  int backwards = 0;
  /// A block stays in one column of tiles and the depth divides the number of stages, so a stage always needs the
  /// weights that it already has.
  int holds = 0;

  float residual_scale = 1;
  float output_factor = 1;
  int guard = 0;  // the number by which an overflow is reported
};
