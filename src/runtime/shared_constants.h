// Lets an engine's programs hold one copy of the weights that their passes have folded or rearranged alike.
#pragma once

#include <mutex>

#include "ir/graph.h"

namespace propfan::runtime {

/// Thread-safe. It keeps no graph alive.
class SharedConstants {
 public:
  /// Gives each large constant of a new graph the memory of an equal one in an earlier graph, if there is one. Weights
  /// are known by their address, so a device then holds them once too. They must not be lent.
  void share(const ir::GraphPtr& graph);

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<const ir::Graph>> earlier_;
};

}  // namespace propfan::runtime
