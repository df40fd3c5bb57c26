// Device memory for the results that `run` hands to its callers. Freeing it waits for the whole GPU, and new host
// memory must be cleared, so a result that is dropped comes back here instead.
#pragma once

#include <atomic>
#include <cstddef>
#include <list>
#include <memory>
#include <mutex>

namespace propfan::runtime {

/// Thread-safe. Results are written on the legacy default stream, so a dropped one can be used again at once unless
/// another stream may still read it. Those that outlive the pool are freed when they are dropped.
class ResultPool : public std::enable_shared_from_this<ResultPool> {
 public:
  /// Memory of exactly that size, or null. Only in that case does it free any, so that the pool's idle memory stays
  /// below the most that its results have taken at one time.
  std::shared_ptr<void> take(std::size_t bytes);
  /// Makes new memory a result, which comes back when it is dropped.
  std::shared_ptr<void> adopt(std::shared_ptr<void> memory, std::size_t bytes);
  void free_idle_memory();

  /// Keeps a result's memory from being used again. It does nothing to memory from elsewhere.
  static void forbid_reuse(const std::shared_ptr<void>& result);

 private:
  struct Block {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
    std::atomic<bool> is_reusable = true;
  };
  using Blocks = std::list<Block>;  // a block moves between lists with no allocation, which a destructor cannot afford

  struct GiveBack {
    std::weak_ptr<ResultPool> pool;
    Blocks block;

    void operator()(void* /*data*/);
  };

  std::shared_ptr<void> hand_out(Blocks block);

  std::mutex mutex_;
  Blocks idle_;  // the oldest first
  std::size_t used_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
};

}  // namespace propfan::runtime
