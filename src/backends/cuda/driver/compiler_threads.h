// Compiles kernels on the other cores, while the caller writes more of them, or times those that are ready.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <unordered_map>
#include <vector>

#include "backends/cuda/driver/compiler.h"

namespace propfan::cuda {

/// For one calling thread, in which errors come.
class CompilerThreads {
 public:
  CompilerThreads() = default;
  CompilerThreads(const CompilerThreads&) = delete;
  CompilerThreads& operator=(const CompilerThreads&) = delete;
  /// Waits only for the programs that have been begun.
  ~CompilerThreads();

  /// In the order in which they will be needed; they may repeat.
  void add(std::span<const Function* const> functions);

  /// For some that were added. The caller helps with the compiling while it has to wait.
  void prepare(std::span<const Function* const> some);
  /// Only here do the other threads use the GPU too, to load the kernels.
  void prepare_all(const std::function<void(std::size_t done, std::size_t total)>& report);

 private:
  struct Program {
    std::vector<const Function*> functions;
    bool is_done = false;
  };

  // The caller of these holds the lock.
  void start_threads();
  /// Lets go of it meanwhile. False if all have been begun.
  bool compile_next(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::vector<const Function*> functions_;
  std::deque<Program> programs_;
  std::unordered_map<const Function*, const Program*> places_;
  std::deque<Program*> waiting_;
  Program* open_ = nullptr;  // one of those, which more functions may still join
  bool loads_ = false;
  std::size_t running_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace propfan::cuda
