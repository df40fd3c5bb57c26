// Lets an engine's programs hold one copy of the weights that their passes have rearranged alike.
#pragma once

#include <mutex>

#include "ir/graph.h"

namespace propfan::cuda {

/// Thread-safe. It keeps no graph alive.
class SharedConstants {
 public:
  /// The same graph, with each large constant replaced by an equal one of an earlier graph, if there is one. Weights
  /// are known by their address, so the device then holds them once too.
  ir::GraphPtr share(ir::GraphPtr graph);

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<const ir::Graph>> earlier_;
};

}  // namespace propfan::cuda
