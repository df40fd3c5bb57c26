// The threads take programs from one list, in its order, and end when it is empty.
#include "backends/cuda/driver/compiler_threads.h"

#include <algorithm>

#include "core/workers.h"

namespace propfan::cuda {
namespace {

/// Programs grow with the number of kernels before them, since a few kernels are done sooner on a core each.
std::size_t most_in_a_program(std::size_t earlier) { return std::min<std::size_t>(1 + (earlier / 12), 8); }

}  // namespace

CompilerThreads::~CompilerThreads() {
  const std::scoped_lock lock(mutex_);
  waiting_.clear();
}

void CompilerThreads::add(std::span<const Function* const> functions) {
  const std::scoped_lock lock(mutex_);
  for (const Function* function : functions) {
    if (places_.contains(function)) continue;
    const bool shares = function->can_share_program();
    Program* const program = shares && open_ != nullptr ? open_ : waiting_.emplace_back(&programs_.emplace_back());
    program->functions.push_back(function);
    if (shares) open_ = program->functions.size() < most_in_a_program(functions_.size()) ? program : nullptr;
    places_[function] = program;
    functions_.push_back(function);
  }
  start_threads();
}

void CompilerThreads::start_threads() {
  const std::size_t tasks = running_ + waiting_.size() - (open_ != nullptr ? 1 : 0);
  for (; running_ + 1 < threads_for_tasks(tasks); ++running_) {
    threads_.emplace_back([this] {
      std::unique_lock lock(mutex_);
      while (compile_next(lock)) {
      }
      --running_;
    });
  }
}

bool CompilerThreads::compile_next(std::unique_lock<std::mutex>& lock) {
  const auto next = std::ranges::find_if(waiting_, [&](const Program* program) { return program != open_; });
  if (next == waiting_.end()) return false;
  Program& program = **next;
  waiting_.erase(next);
  const bool loads = loads_;
  lock.unlock();
  try {
    Function::compile_together(program.functions);
    if (loads) std::ranges::for_each(program.functions, &Function::prepare);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the caller prepares each again
  }
  lock.lock();
  program.is_done = true;
  return true;
}

void CompilerThreads::prepare(std::span<const Function* const> some) {
  for (const Function* function : some) {
    std::unique_lock lock(mutex_);
    open_ = nullptr;
    while (!places_.at(function)->is_done && compile_next(lock)) {
    }
    lock.unlock();
    function->prepare();
  }
}

void CompilerThreads::prepare_all(const std::function<void(std::size_t, std::size_t)>& report) {
  {
    const std::scoped_lock lock(mutex_);
    open_ = nullptr;
    loads_ = true;
    waiting_.clear();
    for (Program& program : programs_) waiting_.emplace_back(&program)->is_done = false;
    start_threads();
  }
  for (std::size_t i = 0; i < functions_.size(); ++i) {
    report(i, functions_.size());
    prepare(std::span(functions_).subspan(i, 1));
  }
}

}  // namespace propfan::cuda
