// Uploading each constant once.
#include "runtime/target.h"

#include <utility>

namespace propfan::runtime {

Target::Recall::Recall(Target& target) : target_(target), lock_(target.loan_mutex_) {
  if (target.is_lent_ && target.recalls_ == 0) target.backend_->restore_weights();
  ++target.recalls_;
}

Target::Recall::~Recall() {
  if (--target_.recalls_ > 0) return;
  const std::vector<ir::GraphPtr> graphs = std::exchange(target_.new_programs_, {});
  if (!target_.is_lent_) return;
  try {
    for (const ir::GraphPtr& graph : graphs) target_.backend_->lend_weights(*graph);
    if (graphs.empty()) target_.backend_->lend_weights(ir::Graph());
  } catch (const std::bad_alloc&) {
    target_.backend_->restore_weights();
    target_.is_lent_ = false;
  }
}

void Target::lend_weights(const ir::Graph& lowered) {
  const std::scoped_lock lock(loan_mutex_);
  backend_->lend_weights(lowered);
  is_lent_ = true;
}

void Target::restore_weights() {
  const std::scoped_lock lock(loan_mutex_);
  if (recalls_ == 0 && std::exchange(is_lent_, false)) backend_->restore_weights();
}

void Target::add_program(const ir::GraphPtr& lowered) {
  constants_.share(lowered);
  const std::scoped_lock lock(loan_mutex_);
  if (recalls_ > 0) new_programs_.push_back(lowered);
}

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
