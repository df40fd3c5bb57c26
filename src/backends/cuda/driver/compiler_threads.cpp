// The threads take programs from one list, in its order.
#include "backends/cuda/driver/compiler_threads.h"

#include <algorithm>
#include <optional>

#include "core/workers.h"

namespace propfan::cuda {
namespace {

constexpr std::size_t most_in_a_program = 8;

}  // namespace

CompilerThreads::CompilerThreads(std::span<const Function* const> functions, bool may_use_gpu)
    : may_use_gpu_(may_use_gpu) {
  for (const Function* function : functions) {
    if (places_.try_emplace(function).second) functions_.push_back(function);
  }
  // A few kernels are done sooner on a core each.
  const std::size_t threads = threads_for_tasks(functions_.size());
  const std::size_t together = std::min(functions_.size() / std::max<std::size_t>(threads, 1), most_in_a_program);
  std::optional<std::size_t> shared;
  for (const Function* function : functions_) {
    const bool joins = function->can_share_program() && shared && programs_[*shared].size() < together;
    if (!joins) programs_.emplace_back();
    const std::size_t place = places_[function] = joins ? *shared : programs_.size() - 1;
    programs_[place].push_back(function);
    if (function->can_share_program()) shared = place;
  }
  for (std::size_t i = 1; i < threads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) {
      while (!stop.stop_requested() && compile_next()) {
      }
    });
  }
}

bool CompilerThreads::compile_next() {
  const std::size_t place = next_++;
  if (place >= programs_.size()) return false;
  try {
    Function::compile_together(programs_[place]);
    if (may_use_gpu_) std::ranges::for_each(programs_[place], &Function::prepare);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the caller prepares each again
  }
  return true;
}

void CompilerThreads::prepare(std::span<const Function* const> some) {
  for (const Function* function : some) {
    // With a few more begun, this one is nearly done, and the caller's core does not idle for long.
    while (next_ <= places_.at(function) + threads_.size() && compile_next()) {
    }
    function->prepare();
  }
}

void CompilerThreads::prepare_all(const std::function<void(std::size_t, std::size_t)>& report) {
  for (std::size_t i = 0; i < functions_.size(); ++i) {
    report(i, functions_.size());
    prepare(std::span(functions_).subspan(i, 1));
  }
}

}  // namespace propfan::cuda
