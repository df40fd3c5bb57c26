// A MatMul or Conv as the Hopper kernel sees it, and its operand as TMA does.
#pragma once

#include "backends/cuda/driver/kernel_launch.h"
#include "backends/cuda/tactics/plane.h"
#include "core/types.h"

namespace propfan::cuda {

/// A product of [height, taps x channels] and [taps x channels, width].
struct HopperProblem {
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

  /// Empty unless the kernel can compute it.
  static std::optional<HopperProblem> of(const ir::Node& node);

  [[nodiscard]] std::int64_t block_depth() const { return 128 / static_cast<std::int64_t>(size_of(type)); }
  /// In blocks.
  [[nodiscard]] std::int64_t depth() const { return taps * divide_up(channels, block_depth()); }
  [[nodiscard]] bool is_ragged() const { return width % 8 != 0; }

  [[nodiscard]] std::int64_t group_width() const { return width / groups; }
  [[nodiscard]] std::int64_t tiles_across(std::int64_t columns) const {
    return groups * divide_up(group_width(), columns);
  }

  /// Whether the taps along x can share a stage.
  [[nodiscard]] bool can_have_halo() const { return !axes.empty() && axes[0].kernel > 1 && axes[0].stride == 1; }
  /// The same with one tap along x, and a row for each pixel of the padded lines.
  [[nodiscard]] HopperProblem with_halo() const;

  /// Describes input 0, for boxes of `rows`.
  [[nodiscard]] MapEncoder encoder(std::int64_t rows, SymbolValues symbols) const;
};

}  // namespace propfan::cuda
