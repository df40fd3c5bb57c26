// Elements that lie in memory at regular steps, and how to copy them out.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "backends/cpu/kernels.h"

namespace propfan::cpu {

struct Axis {
  Index size = 1;
  Index stride = 0;  // in elements
};

/// Outermost first.
using Axes = std::vector<Axis>;

/// The first `count` of each.
Axes make_axes(const Shape& shape, const Shape& strides, std::size_t count);
/// The same walk through memory in as few axes as possible, but at least one.
Axes collapse(const Axes& axes);
Index count_of(const Axes& axes);

/// Where the element at a row-major position lies.
inline Index offset_of(const Axes& axes, Index position) {
  Index offset = 0;
  for (std::size_t axis = axes.size(); axis-- > 1; position /= axes[axis].size) {
    offset += position % axes[axis].size * axes[axis].stride;
  }
  return axes.empty() ? 0 : offset + position * axes[0].stride;
}

/// Calls `visit(offset, length)` for each stretch of the last axis among `count` elements from position `first` on.
template <class Visit>
void for_each_stretch(const Axes& axes, Index first, Index count, const Visit& visit) {
  const Axis inner = axes.back();
  const Axis outer = axes.size() > 1 ? axes[axes.size() - 2] : Axis{};
  for (const Index end = first + count; first < end;) {
    // Divisions are slow, so they are done once for each plane.
    Index column = first % inner.size;
    Index row_offset = offset_of(axes, first - column);
    for (Index row = first / inner.size % outer.size; row < outer.size && first < end; ++row) {
      const Index length = std::min(inner.size - column, end - first);
      visit(row_offset + column * inner.stride, length);
      first += length;
      row_offset += outer.stride;
      column = 0;
    }
  }
}

/// Calls `function` with the size as a constant if it is that of one number, so that a copy needs no call.
template <class Function>
void with_size(Index bytes, const Function& function) {
  if (bytes == 1) return function(std::integral_constant<Index, 1>());
  if (bytes == 4) return function(std::integral_constant<Index, 4>());
  if (bytes == 8) return function(std::integral_constant<Index, 8>());
  function(bytes);
}

/// Copies `count` elements of `element_bytes` each, from position `first` on, to dense memory.
void copy_stretch(const std::byte* from, const Axes& axes, Index element_bytes, Index first, Index count,
                  std::byte* to);

/// Whether `copy_all` does much better than `copy_stretch` on these collapsed axes.
bool is_transposition(const Axes& axes, Index element_bytes);
/// Copies all elements to dense memory, in parallel. The axes are collapsed.
void copy_all(const Resources& resources, const std::byte* from, const Axes& axes, Index element_bytes, std::byte* to);

/// A copy of a dense tensor with a border around it.
class Padding {
 public:
  Padding(const Shape& shape, const Shape& before, const Shape& after, Index element_bytes);

  [[nodiscard]] const Shape& padded_shape() const { return padded_; }
  [[nodiscard]] bool is_copy() const { return padded_ == shape_; }
  void run(const Resources& resources, const void* from, const void* fill, void* to) const;

 private:
  /// A plane is all axes from the one before the last padded one on. Nothing if it is all border.
  [[nodiscard]] std::optional<Index> source_plane(Index plane) const;

  Shape shape_;
  Shape before_;
  Shape padded_;
  std::size_t last_padded_ = 0;  // the axes after this one have no border
  Index element_bytes_;
};

}  // namespace propfan::cpu
