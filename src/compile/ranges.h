// The sizes that an engine is tuned for: chosen from the options, and widened by the inputs that come.
#pragma once

#include <mutex>

#include "compile/data_sizes.h"
#include "propfan/log.h"
#include "runtime/routine.h"
#include "runtime/slot.h"

namespace propfan::compile {

/// Each has a range for every input.
using Profiles = std::vector<std::vector<ShapeRange>>;

/// `graph` is the model's own, and the result is for the caller's tensors. Logs the sizes that it had to choose itself.
Profiles choose_profiles(const ir::Graph& graph, const BuildOptions& options);

/// The typical sizes are those of the `opt` shapes and values, changed if the model cannot take those.
runtime::TunedSizes tuned_sizes(const ir::Graph& graph, const std::vector<ShapeRange>& ranges, const DataSizes& data);

/// Thread-safe.
class Ranges {
 public:
  Ranges(const ir::Graph& graph, Profiles profiles, ValueRanges values, bool strict);

  [[nodiscard]] Profiles profiles() const;
  [[nodiscard]] ValueRanges values() const;

  // The inputs fit the graph's types.

  /// With strict shapes, throws if no profile holds all sizes.
  void check(std::span<const runtime::Slot> inputs) const;
  /// Widens the nearest profile.
  void widen(std::span<const runtime::Slot> inputs);
  /// Refuses or widens, for the values of a tensor on the host that has a range of them.
  void admit_values(const std::string& input, const TensorView& tensor);

 private:
  [[nodiscard]] std::size_t nearest(std::span<const runtime::Slot> inputs) const;
  Severity count_widening();

  const ir::Graph& graph_;
  mutable std::mutex mutex_;
  Profiles profiles_;
  const Profiles first_profiles_;  // before any widening
  ValueRanges values_;
  bool strict_;
  int widenings_ = 0;
};

}  // namespace propfan::compile
