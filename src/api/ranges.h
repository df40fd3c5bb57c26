// The sizes that an engine is tuned for: chosen from the options, and widened by the inputs that come.
#pragma once

#include <mutex>

#include "propfan/options.h"
#include "runtime/slot.h"

namespace propfan::api {

/// A range for each input. Logs the sizes that it had to choose itself.
std::vector<ShapeRange> choose_ranges(const ir::Graph& graph, const BuildOptions& options);

/// The values of the graph's symbols at the `opt` shapes, changed if the model cannot take those.
std::vector<std::int64_t> typical_symbols(const ir::Graph& graph, const std::vector<ShapeRange>& ranges);

/// Thread-safe.
class Ranges {
 public:
  Ranges(const ir::Graph& graph, std::vector<ShapeRange> ranges, bool strict)
      : graph_(graph), ranges_(std::move(ranges)), strict_(strict) {}

  [[nodiscard]] std::vector<ShapeRange> get() const;

  // The inputs fit the graph's types.

  /// With strict shapes, throws if a size is outside its range.
  void check(std::span<const runtime::Slot> inputs) const;
  void widen(std::span<const runtime::Slot> inputs);

 private:
  const ir::Graph& graph_;
  mutable std::mutex mutex_;
  std::vector<ShapeRange> ranges_;
  bool strict_;
  int widenings_ = 0;
};

}  // namespace propfan::api
