// The ways to compute a convolution.
#pragma once

#include "backends/cpu/strided.h"

namespace propfan::cpu {

/// A convolution's windows as the rows of a matrix, in its padded input.
struct Windows {
  Axes rows;
  std::vector<Run> runs;
};

/// The sizes of a Conv or a Window. The vectors have one entry for each spatial axis.
struct Geometry {
  /// Leading spatial axes of size 1 are added until there are `least_rank`.
  Geometry(const ir::Node& node, SymbolValues symbols, std::size_t least_rank = 0);

  [[nodiscard]] Padding padding(Index element_bytes) const;
  /// Of a group with so many input channels.
  [[nodiscard]] Windows windows(Index channels) const;

  Index batch;
  Index input_channels;
  Index output_channels;
  Shape input;
  Shape output;
  Shape kernel;
  Shape strides;
  Shape dilations;
  Shape before;
  Shape after;
};

/// With no `packed` weights, it reads input 1.
LaunchPtr plan_direct(const Resources& resources, const ir::Node& node, SymbolValues symbols, const float* packed);

/// Has constant weights, one or two spatial axes, and groups whose output channels fill at most one vector.
bool suits_onednn(const Routines& simd, const ir::Node& node);
KernelPtr make_onednn(const Resources& resources, const ir::Node& node);
std::string onednn_version();

/// Has a group for each channel, and one or two spatial axes.
bool is_depthwise(const ir::Node& node);
std::vector<Tactic> depthwise_tactics(const ir::Node& node);

/// Has constant 3x3 weights, one group, steps of 1, and enough channels for the transforms to pay.
bool suits_winograd(const ir::Node& node);
/// `size` is 2 or 4: the side of a tile of results.
KernelPtr make_winograd(const Resources& resources, const ir::Node& node, Index size);

/// Whether `split_phases` has filled its kernel up with zeros. Along each axis, of "phases" the first "full_phases"
/// have none. Such a Conv takes no epilogue.
bool has_filler_taps(const ir::Node& node);
/// Makes any tactic give the results that it would without those taps. It reads the plain weights.
KernelPtr skip_filler_taps(const Resources& resources, const ir::Node& node, KernelPtr kernel);

}  // namespace propfan::cpu
