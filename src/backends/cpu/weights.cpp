// Packs each constant once.
#include "backends/cpu/weights.h"

#include <utility>

#include "backends/cpu/memory.h"

namespace propfan::cpu {

/// Weights of middling size lie side by side in slabs, so that they too get huge pages. Untouched pages cost nothing.
std::shared_ptr<float> WeightCache::allocate(Index count) {
  constexpr Index slab_floats = Index{16} << 20;
  const auto fresh = [&](Index size) {
    return std::static_pointer_cast<float>(allocate_memory(size * sizeof(float), allocator_));
  };
  if (allocator_ || count < slab_floats / 1024 || count > slab_floats / 4) return fresh(count);
  if (!slab_ || slab_used_ + count > slab_floats) {
    slab_ = fresh(slab_floats);
    slab_used_ = 0;
  }
  // With a count of its own, so that its entry expires with its kernels: another constant may get the same address.
  float* start = slab_.get() + std::exchange(slab_used_, round_up(slab_used_ + count, 16));
  return {start, [slab = slab_](float* /*start*/) mutable { slab.reset(); }};
}

Packed WeightCache::get(const void* source, const std::string& form, Index count,
                        const std::function<void(float*)>& pack) {
  const std::lock_guard lock(mutex_);
  std::weak_ptr<const float>& entry = entries_[{source, form}];
  if (Packed packed = entry.lock()) return packed;
  const auto memory = allocate(count);
  pack(memory.get());
  entry = memory;
  if (entries_.size() % 256 == 0) std::erase_if(entries_, [](const auto& item) { return item.second.expired(); });
  return memory;
}

}  // namespace propfan::cpu
