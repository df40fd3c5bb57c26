// What is known of a value in a batch, and the rules that give it for one instruction.
#pragma once

#include <optional>
#include <vector>

#include "compile/batching/sizes.h"
#include "ir/graph.h"

namespace propfan::compile::batching {

/// Where a tensor holds the rows: `axis` is really the three axes [outer, row, inner].
struct Rows {
  int axis = 0;
  /// Absent if the tensor does not vary along the axis, so that any split is right.
  std::optional<Dim> outer = 1;
};

/// The elements that belong to row r are those that the row gives alone, plus `r * step`. A step is how exporters and
/// lowerings index a flattened batch.
struct Elements {
  Dim step = 0;
  /// Bounds on what a row gives alone, in an int64 tensor.
  std::optional<Dim> low = {};
  std::optional<Dim> high = {};
  /// Whether that can differ from one row to the next.
  bool varies = false;
};

struct Fact {
  Dims shape = {};
  /// Absent for a value that all rows share, which is the same as for one row alone.
  std::optional<Rows> rows = {};
  Elements elements = {};
  /// Instead of the two above: the number that fills the tensor, which depends on how many rows there are.
  std::optional<Dim> count = {};
};

using Facts = std::vector<Fact>;

/// Where the node's results hold the rows, given that some operand does. Nothing if it may mix or reorder them.
std::optional<Rows> follow_rows(const ir::Node& node, const Facts& operands, const Dims& shape);

/// The elements of one of its results. Nothing if it uses an operand's step or count in a way that no rule covers.
std::optional<Elements> follow_elements(const ir::Node& node, int result, const Facts& operands, Sizes& sizes);

/// Whether `indices` into an axis of `size`, which holds one row after another, lead each row only to itself.
bool stays_in_own_row(const Fact& indices, const Dim& size);

}  // namespace propfan::compile::batching
