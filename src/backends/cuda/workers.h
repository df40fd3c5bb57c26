// Shares out host work while an engine is made.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

namespace propfan::cuda {

/// The calling thread is one of them.
inline std::size_t threads_for_tasks(std::size_t count) {
  return std::min<std::size_t>({count, std::thread::hardware_concurrency(), 32});
}

/// Calls `work(i)` for each i below `count`, on the calling thread and others.
template <class Work>
void on_all_cores(std::size_t count, const Work& work) {
  std::atomic<std::size_t> next = 0;
  const auto take_turns = [&] {
    for (std::size_t i = next++; i < count; i = next++) work(i);
  };
  std::vector<std::future<void>> workers;
  for (std::size_t i = 1; i < threads_for_tasks(count); ++i)
    workers.push_back(std::async(std::launch::async, take_turns));
  take_turns();
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace propfan::cuda
