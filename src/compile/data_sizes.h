// What can be said before a run about sizes that depend on data.
#pragma once

#include <map>
#include <optional>

#include "ir/graph.h"
#include "propfan/options.h"

namespace propfan::compile {

/// By input name: the range of each element.
using ValueRanges = std::map<std::string, ShapeRange>;

/// Fills in a missing `min` or `max`. Throws ErrorCode::invalid_argument if a range does not fit its input.
ValueRanges check_value_ranges(const ir::Graph& graph, ValueRanges values);

class DataSizes {
 public:
  /// `values` have passed `check_value_ranges`.
  DataSizes(const ir::GraphPtr& graph, ValueRanges values);

  // `sizes` has the values of the inputs' symbols.

  /// Holds whenever the inputs' values are in their ranges.
  [[nodiscard]] std::optional<std::int64_t> upper_bound(const Dim& dim, SymbolValues sizes) const;
  /// Gives the symbols that follow from the inputs' `opt` values their values in `sizes`, and returns them.
  std::vector<int> fill_typical(std::span<std::int64_t> sizes) const;

 private:
  /// In terms of symbols about which nothing more is known.
  [[nodiscard]] Dim resolve(const Dim& dim, SymbolValues sizes, bool typical) const;

  ir::GraphPtr graph_;  // with a symbol for each element of the inputs in `values_`
  ValueRanges values_;
};

}  // namespace propfan::compile
