// Packs each constant once.
#include "backends/cpu/weights.h"

#include "backends/cpu/memory.h"

namespace propfan::cpu {

Packed WeightCache::get(const void* source, const std::string& form, Index count,
                        const std::function<void(float*)>& pack) {
  const std::lock_guard lock(mutex_);
  std::weak_ptr<const float>& entry = entries_[{source, form}];
  if (Packed packed = entry.lock()) return packed;
  const auto memory = std::static_pointer_cast<float>(allocate_memory(count * sizeof(float), allocator_));
  pack(memory.get());
  entry = memory;
  return memory;
}

}  // namespace propfan::cpu
