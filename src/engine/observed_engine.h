// An engine of short life, whose graph shows values to the host as it runs.
#pragma once

#include "engine/context_impl.h"

namespace propfan::engine {

class ObservedEngine {
 public:
  using Observer = std::function<void(const ir::Node&, const Tensor&)>;

  /// The durable's graph has nodes of passes/precision/observe.h.
  ObservedEngine(formats::Durable durable, LoadOptions options, Observer observer);

  Context::Impl context;
};

/// For an engine that runs too few times to repay tuning, and must run even if the caller's is only to be stored.
LoadOptions for_few_runs(LoadOptions options);

}  // namespace propfan::engine
