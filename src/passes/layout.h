// Where the elements of a value lie in the tensor that a chain of movement nodes made it from.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace propfan::passes {

class Layout {
 public:
  struct Run {
    Dim size;
    Dim stride;
  };
  /// Outermost first. An axis that a Reshape merged from others may need several, and one of size 1 has none.
  using Runs = std::vector<Run>;

  Layout(const Dims& shape, const Dims& strides, Dim offset);
  static Layout dense(const Dims& shape) { return {shape, dense_strides(shape), 0}; }

  /// Whether it is a Reshape, Transpose, Broadcast or Slice.
  static bool can_follow(ir::Expr x);
  /// Becomes the layout of the node's result. On false that has none, and the object is spoilt.
  [[nodiscard]] bool follow(const ir::Node& node);
  [[nodiscard]] bool reshape(const Dims& shape);

  /// One stride per axis, if that describes it; 0 for an axis of size 1.
  [[nodiscard]] std::optional<Dims> strides() const;
  [[nodiscard]] const std::vector<Runs>& axes() const { return axes_; }
  /// Of all axes in turn, with those merged that follow each other in memory.
  [[nodiscard]] Runs merged_runs() const;
  [[nodiscard]] const Dim& offset() const { return offset_; }
  /// Whether the elements follow each other in memory.
  [[nodiscard]] bool is_contiguous() const;

 private:
  static bool merge_last(Runs& runs);
  [[nodiscard]] Runs all_runs() const;
  bool slice(const ir::Node& node);
  bool broadcast(const Dims& from, const Dims& to);

  std::vector<Runs> axes_;
  Dim offset_;
};

/// Whether a Broadcast is known to repeat elements, and does not just reconcile two sizes that are likely equal.
bool expands(ir::Expr x);

/// A value as a layout of another's elements.
struct Origin {
  ir::Expr source;
  Layout layout;
};

/// Follows `x` back through Reshapes, Transposes and, if asked, Broadcasts. Casts between floating-point types on the
/// way are built again on the source.
std::optional<Origin> origin_of(ir::Expr x, bool through_broadcasts);

/// The axes from the outermost in memory to the innermost, if the strides are those of a transposed dense tensor.
std::optional<ir::Ints> memory_order(const Dims& shape, const Dims& strides);

/// The permutation that undoes one.
ir::Ints inverse(const ir::Ints& permutation);

/// Item i of the result is item permutation[i].
template <class T>
std::vector<T> permuted(const std::vector<T>& items, const ir::Ints& permutation) {
  std::vector<T> result;
  result.reserve(items.size());
  for (const std::int64_t axis : permutation) result.push_back(items[axis]);
  return result;
}

}  // namespace propfan::passes
