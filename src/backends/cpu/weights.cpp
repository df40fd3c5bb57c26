// Lays packed weights out in host memory.
#include "backends/cpu/weights.h"

#include <algorithm>
#include <utility>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"

namespace propfan::cpu {

/// Weights of middling size lie side by side in slabs, so that they too get huge pages. Untouched pages cost nothing.
std::shared_ptr<float> WeightPacker::allocate(Index count) {
  constexpr Index slab_floats = Index{16} << 20;
  const auto fresh = [&](Index size) {
    return std::static_pointer_cast<float>(allocate_memory(size * sizeof(float), allocator_));
  };
  if (allocator_ || count < slab_floats / 1024 || count > slab_floats / 4) return fresh(count);
  const std::scoped_lock lock(mutex_);
  if (!slab_ || slab_used_ + count > slab_floats_) {
    // Slabs grow with the weights, so that an engine reserves addresses in proportion to those.
    slab_floats_ = std::min(std::max(2 * slab_floats_, count), slab_floats);
    slab_ = fresh(slab_floats_);
    slab_used_ = 0;
  }
  return {slab_, slab_.get() + std::exchange(slab_used_, round_up(slab_used_ + count, 16))};
}

Packed WeightPacker::get(const Tensor& source, const std::string& form, Index count,
                         const std::function<void(float*)>& pack, Unpack unpack) {
  const auto make = [&] {
    std::shared_ptr<float> memory = allocate(count);
    pack(memory.get());
    return memory;
  };
  runtime::WeightStore::Unpack undo;
  if (unpack) {
    undo = [unpack = std::move(unpack)](const void* packed, void* plain) {
      unpack(static_cast<const float*>(packed), static_cast<float*>(plain));
    };
  }
  return std::static_pointer_cast<const float>(store_.get(source, form, make, std::move(undo)));
}

}  // namespace propfan::cpu
