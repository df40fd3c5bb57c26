// The ways to compute a convolution.
#pragma once

#include "backends/cpu/strided.h"
#include "backends/cpu/weights.h"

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
LaunchPtr plan_direct(const Resources& resources, const ir::Node& node, SymbolValues symbols, const Packed& packed);

/// Has constant weights, one or two spatial axes, and groups whose output channels fill at most one vector.
bool suits_onednn(const Routines& simd, const ir::Node& node);
KernelPtr make_onednn(const Resources& resources, const ir::Node& node);
std::string onednn_version();

/// Has a group for each channel, and one or two spatial axes.
bool is_depthwise(const ir::Node& node);
std::vector<Tactic> depthwise_tactics(const ir::Node& node);
/// The depthwise kernel, if whole groups with as many outputs as inputs fill a vector.
std::optional<Tactic> narrow_group_tactic(const Routines& simd, const ir::Node& node);

/// The products for each pair of channels, where so many weights meet so many rows. Reading a weight from memory costs
/// about as much as 24 of them, but overlaps with them.
inline Index estimate_cost(Index weights, Index rows) { return weights * std::max<Index>(rows, 24); }

struct CostedTactic {
  Tactic tactic;
  Index cost;
};

/// Has constant weights, up to three spatial axes, and enough channels in a group for the transforms to pay.
bool suits_winograd(const ir::Node& node);
/// Those of Winograd's methods that save work on its window.
std::vector<CostedTactic> winograd_tactics(const ir::Node& node, SymbolValues typical);

/// Whether `split_phases` has filled its kernel up with zeros. Along each axis, of "phases" the first "full_phases"
/// have none. Such a Conv takes no epilogue.
bool has_filler_taps(const ir::Node& node);
/// Makes any tactic give the results that it would without those taps. It reads the plain weights.
KernelPtr skip_filler_taps(const Resources& resources, const ir::Node& node, KernelPtr kernel);

}  // namespace propfan::cpu
