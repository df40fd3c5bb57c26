// The interface through which a program supplies an engine's device memory.
#pragma once

#include <cstddef>

#include "propfan/device.h"

namespace propfan {

/// Serves weights, scratch memory and output tensors. Calls can come from any thread that uses the engine.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Returns memory that is usable at once on any stream, or null if there is none.
  virtual void* allocate(Device device, std::size_t bytes, std::size_t alignment) = 0;
  /// Propfan has no work pending on the memory when it calls this.
  virtual void deallocate(Device device, void* data, std::size_t bytes) noexcept = 0;
};

}  // namespace propfan
