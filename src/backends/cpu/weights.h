// Weights in the order in which a kernel reads them.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "backends/cpu/simd/routines.h"
#include "propfan/allocator.h"
#include "runtime/weight_store.h"

namespace propfan::cpu {

using Packed = std::shared_ptr<const float>;
using Unpack = std::function<void(const float* packed, float* source)>;

/// Finds memory for the packed copies that a WeightStore lacks. Thread-safe.
class WeightPacker {
 public:
  WeightPacker(runtime::WeightStore& store, std::shared_ptr<Allocator> allocator)
      : store_(store), allocator_(std::move(allocator)) {}

  /// As WeightStore::get, for `count` floats that `pack` writes.
  Packed get(const Tensor& source, const std::string& form, Index count, const std::function<void(float*)>& pack,
             Unpack unpack = {});

  // For a form whose size depends on the weights' values.
  [[nodiscard]] runtime::WeightStore& store() const { return store_; }
  std::shared_ptr<float> allocate(Index count);

 private:
  runtime::WeightStore& store_;
  std::shared_ptr<Allocator> allocator_;
  std::mutex mutex_;  // for the slab
  std::shared_ptr<float> slab_;
  Index slab_floats_ = 0;
  Index slab_used_ = 0;
};

}  // namespace propfan::cpu
