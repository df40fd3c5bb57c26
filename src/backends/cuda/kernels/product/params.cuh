// The sizes of one launch of a product's main loop. The host includes this too.
#pragma once

#ifndef __CUDACC_RTC__
#include "backends/cuda/kernels/code_terms.cuh"
#include "backends/cuda/kernels/divisor.cuh"
#endif

struct ProductParams {
  static constexpr int band = 8;  // lines of tiles; see scheduler.cuh

  /// One spatial axis of a convolution.
  struct Axis {
    int positions = 1;  // of windows
    int taps = 1;       // that are fetched one by one
    int stride = 1;
    int padding = 0;  // before the first pixel
    int dilation = 1;
    Divisor by_positions;
    Divisor by_taps;
  };

  int height = 0;        // rows of the result
  int width = 0;         // columns of the weights
  int result_pitch = 0;  // elements from one row to the next
  int residual_pitch = 0;
  int first_column = 0;  // of the tiles and of the packed weights, if a launch has only some columns
  int packed_width = 0;
  int group_width = 0;
  int packed_group_width = 0;
  int group_channels = 0;
  int depth = 0;  // stages for each tile
  Axis x;
  Axis y;
  Axis z;

  int tiles_down = 0;
  int tiles_across = 0;
  Divisor by_line;  // the tiles down if the result is wider than high, else those across
  Divisor by_last_band;
  Divisor by_group_tiles;
  int backwards = 0;

  CodeTerms terms;
  int guard = 0;  // the number by which an overflow is reported
};

/// For mainloop_sm90.cuh.
struct TmaParams : ProductParams {
  int split_shift = 0;  // two to this power of blocks share the depth of one tile (split-K)
  int depth_per_tap = 1;
  Divisor by_depth_per_tap;
  int line_width = 1;  // with a halo, only so many of x's positions are results
  int last_top = 0;    // no tile is fetched from a later row
  int stages = 0;
  Divisor by_stages;
  int pair = 1;  // 2 if a cluster shares the weights of two tiles by multicast
  /// A block stays in one column of tiles and the depth divides the number of stages, so a stage always needs the
  /// weights that it already has.
  int holds = 0;
};

/// For mainloop_sm80.cuh.
struct GatheringParams : ProductParams {
  /// Where the left operand's chunks of 16 bytes lie, for threads that fetch them without TMA.
  struct Gather {
    struct Axis {
      int pixels = 1;
      unsigned pitch = 0;  // chunks from one pixel to the next, or for x between a matrix's rows
    };

    int chunks = 0;  // in the whole depth
    int chunks_per_tap = 1;
    Divisor by_chunks_per_tap;
    unsigned image_pitch = 0;
    Axis x;
    Axis y;
    Axis z;
  };

  Gather gather;
  int split = 1;  // blocks that share the depth of one tile (split-K)
  Divisor by_split;
};
