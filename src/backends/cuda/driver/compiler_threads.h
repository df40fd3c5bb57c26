// Compiles kernels on the other cores, while the caller times those that are ready.
#pragma once

#include <atomic>
#include <functional>
#include <span>
#include <thread>
#include <unordered_map>
#include <vector>

#include "backends/cuda/driver/compiler.h"

namespace propfan::cuda {

/// Errors come in the caller's thread.
class CompilerThreads {
 public:
  /// In the order in which they will be needed; they may repeat. The threads load them too if they `may_use_gpu`.
  CompilerThreads(std::span<const Function* const> functions, bool may_use_gpu);

  /// For some of those. The caller helps with the compiling while it has to wait.
  void prepare(std::span<const Function* const> some);
  void prepare_all(const std::function<void(std::size_t done, std::size_t total)>& report);

 private:
  /// False if all have been begun.
  bool compile_next();

  bool may_use_gpu_;
  std::vector<const Function*> functions_;
  std::vector<std::vector<const Function*>> programs_;
  std::unordered_map<const Function*, std::size_t> places_;  // among those
  std::atomic<std::size_t> next_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace propfan::cuda
