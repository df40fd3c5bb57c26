// Blocks go back and forth between the pool's list and the deleters of results.
#include "runtime/result_pool.h"

#include <algorithm>

namespace propfan::runtime {
namespace {

/// So much may be idle in any case. Blocks that cannot be used again are then freed many at a time, with one wait.
constexpr std::size_t spare_bytes = std::size_t{32} << 20U;
constexpr std::size_t most_idle_blocks = 1024;

}  // namespace

void ResultPool::GiveBack::operator()(void* /*data*/) {
  const std::shared_ptr<ResultPool> owner = pool.lock();
  if (!owner) return block.clear();
  const std::scoped_lock lock(owner->mutex_);
  owner->used_bytes_ -= block.front().bytes;
  owner->idle_.splice(owner->idle_.end(), block);
}

std::shared_ptr<void> ResultPool::hand_out(Blocks block) {
  void* const data = block.front().memory.get();
  {
    const std::scoped_lock lock(mutex_);
    used_bytes_ += block.front().bytes;
    peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  }
  return {data, GiveBack{weak_from_this(), std::move(block)}};
}

std::shared_ptr<void> ResultPool::take(std::size_t bytes) {
  Blocks found;
  Blocks freed;  // outside the lock, since that waits
  {
    const std::scoped_lock lock(mutex_);
    // The oldest, so that runs which drop their results in order get the same addresses again.
    const auto fitting =
        std::ranges::find_if(idle_, [&](const Block& block) { return block.bytes == bytes && block.is_reusable; });
    if (fitting != idle_.end()) {
      found.splice(found.end(), idle_, fitting);
    } else {
      std::size_t idle_bytes = 0;
      for (const Block& block : idle_) idle_bytes += block.bytes;
      if (idle_bytes > std::max(peak_bytes_, spare_bytes) || idle_.size() > most_idle_blocks) freed.swap(idle_);
    }
  }
  return found.empty() ? nullptr : hand_out(std::move(found));
}

std::shared_ptr<void> ResultPool::adopt(std::shared_ptr<void> memory, std::size_t bytes) {
  Blocks block;
  block.emplace_back(std::move(memory), bytes);
  return hand_out(std::move(block));
}

void ResultPool::free_idle_memory() {
  Blocks freed;
  const std::scoped_lock lock(mutex_);
  freed.swap(idle_);
}

void ResultPool::forbid_reuse(const std::shared_ptr<void>& result) {
  if (auto* const deleter = std::get_deleter<GiveBack>(result)) deleter->block.front().is_reusable = false;
}

}  // namespace propfan::runtime
