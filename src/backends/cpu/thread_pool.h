// The one pool of worker threads that all engines of a process share.
#pragma once

#include <atomic>
#include <cstdint>

namespace propfan::cpu {

/// While one lives, workers spin for a moment after each job, so that the next starts at once. Each also counts as a
/// busy CPU, for which no worker is woken.
class RunScope {
 public:
  RunScope();
  RunScope(const RunScope&) = delete;
  RunScope& operator=(const RunScope&) = delete;
  ~RunScope();

 private:
  std::atomic<int>& open_runs_;
};

using TaskFunction = void (*)(const void* context, std::int64_t task, int slot);
void run_tasks(int threads, std::int64_t count, TaskFunction function, const void* context);

/// Calls `function(task, slot)` for each task in [0, count), on the calling thread and on as many free workers as
/// `threads` allows. No two tasks run at once with the same slot, which is below both `threads` and `count`. Each
/// thread works through its own share in order, then helps the others. Tasks run in the caller's FloatMode, which by
/// default flushes denormals. The first exception is thrown again here.
template <class Function>
void parallel_for(int threads, std::int64_t count, const Function& function) {
  const TaskFunction call = [](const void* context, std::int64_t task, int slot) {
    (*static_cast<const Function*>(context))(task, slot);
  };
  run_tasks(threads, count, call, &function);
}

/// The most threads that one job uses.
constexpr int max_threads = 256;

}  // namespace propfan::cpu
