// Shares out host work while an engine is made.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

namespace propfan::cuda {

/// Calls `work(i, is_caller)` for each i below `count`, on the calling thread and others.
template <class Work>
void on_all_cores(std::size_t count, const Work& work) {
  std::atomic<std::size_t> next = 0;
  const auto take_turns = [&](bool is_caller) {
    for (std::size_t i = next++; i < count; i = next++) work(i, is_caller);
  };
  std::vector<std::future<void>> workers;
  for (std::size_t i = 1; i < std::min<std::size_t>({count, std::thread::hardware_concurrency(), 32}); ++i) {
    workers.push_back(std::async(std::launch::async, take_turns, false));
  }
  take_turns(true);
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace propfan::cuda
