// A MatMul or Conv as the main loops of kernels/product see it, and its operand as TMA does.
#pragma once

#include "backends/cuda/driver/kernel_launch.h"
#include "backends/cuda/tactics/plane.h"
#include "core/types.h"

namespace propfan::cuda {

/// The elements from one pixel of an operand to the next. Its `channels` come from the weights, since its own shape can
/// have a formula for them.
Dim pitch_of(ir::Expr input, std::int64_t channels);

/// A product of [height, taps x channels] and [taps x channels, width].
struct ProductProblem {
  DataType type;  // of the operands
  Dim height;
  std::int64_t width = 0;
  std::int64_t groups = 1;
  std::int64_t channels = 0;  // of one group
  std::int64_t taps = 1;
  Dim row_stride;   // between rows of a matrix, or pixels of an image
  Dim line_stride;  // between lines of an image
  Dim images;
  std::vector<PlaneAxis> axes;  // x, y and perhaps z; none for a plain matrix
  bool has_groups_apart = false;

  /// Without a window's taps and axes. Empty unless its weights are constant and its rows contiguous.
  static std::optional<ProductProblem> sizes_of(const ir::Node& node);
  /// Empty unless the main loops can compute it.
  static std::optional<ProductProblem> of(const ir::Node& node);

  [[nodiscard]] std::int64_t block_depth() const { return 128 / static_cast<std::int64_t>(size_of(type)); }
  /// In Hopper's blocks, of which each tap starts a new one.
  [[nodiscard]] std::int64_t depth() const { return taps * divide_up(channels, block_depth()); }
  /// Of the input, in one of those blocks.
  [[nodiscard]] std::int64_t row_bytes() const;
  /// In chunks of 16 bytes, rounded down.
  [[nodiscard]] std::int64_t chunks_per_tap() const { return channels / (block_depth() / 8); }
  [[nodiscard]] bool is_ragged() const { return width % 8 != 0; }

  [[nodiscard]] std::int64_t group_width() const { return width / groups; }
  [[nodiscard]] std::int64_t tiles_across(std::int64_t columns) const {
    return groups * divide_up(group_width(), columns);
  }
  /// Whether tiles so wide would pad a group by more than a third.
  [[nodiscard]] bool wastes_columns(std::int64_t columns) const {
    return round_up(group_width(), columns) * 3 > round_up(group_width(), 32) * 4;
  }

  /// Whether the taps along x can share a stage.
  [[nodiscard]] bool can_have_halo() const { return !axes.empty() && axes[0].kernel > 1 && axes[0].stride == 1; }
  /// The same with one tap along x, and a row for each pixel of the padded lines.
  [[nodiscard]] ProductProblem with_halo() const;

  /// Whether a step of wgmma would reach past a group's channels, where a zero weight would make NaN of the next
  /// group's infinity.
  [[nodiscard]] bool overruns_groups() const;
  /// The same with the images as one more spatial axis and the groups in their place, so that TMA fills in zeros after
  /// each group.
  [[nodiscard]] ProductProblem with_groups_apart() const;

  /// Describes input 0, for boxes of `rows`.
  [[nodiscard]] MapEncoder encoder(std::int64_t rows, SymbolValues symbols) const;
};

/// Whether the main loops can gather windows with these strides, paddings and spans.
bool is_within_reach(std::span<const PlaneAxis> axes, int fetched_axes);

}  // namespace propfan::cuda
