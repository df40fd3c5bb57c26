// Weights in the order in which a kernel reads them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "backends/cpu/simd/routines.h"
#include "propfan/allocator.h"

namespace propfan::cpu {

using Packed = std::shared_ptr<const float>;

/// Lets all nodes that read one constant in one way share a packed copy. Thread-safe.
class WeightCache {
 public:
  explicit WeightCache(std::shared_ptr<Allocator> allocator) : allocator_(std::move(allocator)) {}

  /// `count` floats that `pack` has written. `source` outlives them, and with `form` it decides their content.
  Packed get(const void* source, const std::string& form, Index count, const std::function<void(float*)>& pack);

 private:
  std::shared_ptr<float> allocate(Index count);

  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<float> slab_;
  Index slab_used_ = 0;
  std::mutex mutex_;
  std::map<std::pair<const void*, std::string>, std::weak_ptr<const float>> entries_;
};

}  // namespace propfan::cpu
