// The shape of one launch of one of our kernels.
#pragma once

#include <array>
#include <span>

#include "backends/cuda/driver/libraries.h"

namespace propfan::cuda {

struct Geometry {
  std::array<unsigned, 3> grid = {1, 1, 1};
  unsigned threads = 256;
  unsigned shared_bytes = 0;
  unsigned cluster = 1;   // blocks along x
  bool together = false;  // all blocks run at once, so they may wait for each other; it cannot launch early
  /// Asks for the most shared memory and the least L1 cache, as products have. A multiprocessor must drain before it
  /// divides its memory anew.
  bool prefers_shared = false;
  /// Memory that it reads once, and that is to leave the L2 cache before all else. The same hint on each cp.async makes
  /// the assembler of CUDA 13 write illegal instructions.
  std::span<std::byte> streamed = {};

  /// Calls `set` with each launch attribute that it needs.
  template <class Set>
  void for_each_attribute(const Set& set) const {
    if (together) set({.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value = {.cooperative = 1}});
    if (cluster > 1) set({.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {cluster, 1, 1}}});
    if (!streamed.empty()) {
      constexpr CUaccessProperty streaming = CU_ACCESS_PROPERTY_STREAMING;
      set({.id = CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW,
           .value = {.accessPolicyWindow = {streamed.data(), streamed.size(), 1, streaming, streaming}}});
    }
    if (prefers_shared) {
      set({.id = CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
           .value = {.sharedMemCarveout = CU_SHAREDMEM_CARVEOUT_MAX_SHARED}});
    }
  }
};

}  // namespace propfan::cuda
