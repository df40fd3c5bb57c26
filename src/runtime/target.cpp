// Uploading each constant once.
#include "runtime/target.h"

namespace propfan::runtime {

std::shared_ptr<void> Target::upload(const Tensor& tensor) {
  if (tensor.bytes() == 0) return nullptr;
  const std::scoped_lock lock(mutex_);
  if (uploads_.size() >= sweep_at_) {
    std::erase_if(uploads_, [](const auto& entry) { return entry.second.expired(); });
    sweep_at_ += uploads_.size();
  }
  std::weak_ptr<void>& known = uploads_[{tensor.data(), tensor.bytes()}];
  if (std::shared_ptr<void> memory = known.lock()) return memory;
  // Holding the tensor keeps its address from being given to other content.
  const auto both = std::make_shared<std::pair<Tensor, std::shared_ptr<void>>>(tensor, backend_->upload(tensor));
  std::shared_ptr<void> memory(both, both->second.get());
  known = memory;
  return memory;
}

}  // namespace propfan::runtime
