// A mask that is made from smaller tensors is stored only while it is small. Beyond that, attention computes it a few
// rows at a time, so that memory does not grow with the square of the length.
//
// Such an Attention is a Fused node with its attributes. Its inputs are q, k, v, the stored mask, which has no rows if
// it would be large, and then what the mask is made from.
#pragma once

#include "backends/cpu/region.h"

namespace propfan::cpu {

/// For a graph whose regions are not fused yet.
ir::GraphPtr fuse_attention_masks(const Routines& simd, const ir::Graph& graph);
bool can_compute_mask(const ir::Node& node);
/// A region with that node's inputs, whose result is its mask.
ir::GraphPtr cut_mask(const ir::Node& node);

/// Computes rows of such a mask, counted over all axes but the last.
class MaskRows {
 public:
  MaskRows(const Resources& resources, const ir::Node& node, const ir::Graph& mask, SymbolValues symbols);

  [[nodiscard]] Index scratch_floats() const { return divide_up(region_.last_pass().scratch_bytes, float_bytes); }
  /// On this thread.
  void compute(const Arguments& arguments, Index first, Index count, float* to, float* scratch) const;

 private:
  Index keys_;
  Region region_;
};

}  // namespace propfan::cpu
