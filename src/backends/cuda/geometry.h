// The shape of one launch of one of our kernels.
#pragma once

#include <array>
#include <cstdint>

#include "backends/cuda/driver/libraries.h"

namespace propfan::cuda {

struct Geometry {
  static constexpr unsigned few_threads = 1 << 16;

  std::array<unsigned, 3> grid = {1, 1, 1};
  unsigned threads = 256;
  unsigned shared_bytes = 0;
  unsigned cluster = 1;   // blocks along x
  bool together = false;  // all blocks run at once, so they may wait for each other; it cannot launch early

  /// Calls `set` with each launch attribute that it needs.
  template <class Set>
  void for_each_attribute(const Set& set) const {
    if (together) set({.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value = {.cooperative = 1}});
    if (cluster > 1) set({.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {cluster, 1, 1}}});
    // A multiprocessor must drain before it divides its memory anew between the L1 cache and shared memory. A small
    // kernel needs no cache, so it takes the division that the products around it have.
    if (std::uint64_t{grid[0]} * grid[1] * grid[2] * threads <= few_threads) {
      set({.id = CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
           .value = {.sharedMemCarveout = CU_SHAREDMEM_CARVEOUT_MAX_SHARED}});
    }
  }
};

}  // namespace propfan::cuda
