// The numbers by which the kernels of an engine's programs report.
#include "backends/cuda/session.h"

#include <algorithm>
#include <utility>

#include "passes/precision/precision.h"

namespace propfan::cuda {

int Session::register_fault(std::string message) {
  const std::scoped_lock lock(mutex_);
  faults_.push_back(std::move(message));
  return static_cast<int>(faults_.size());
}

int Session::register_guard(const ir::Node& node) { return options.guards(node) ? register_inner_guard(node) : 0; }

int Session::register_inner_guard(const ir::Node& node) {
  if (!passes::has_float16(options.precision) || ir::stands_only_for(node, options.model_halves)) return 0;
  const ir::Site site = ir::Site::of(node);
  const std::scoped_lock lock(mutex_);
  // All the tactics of one node ask in a row.
  if (guarded_.empty() || guarded_.back() != site) guarded_.push_back(site);
  return static_cast<int>(guarded_.size());
}

void Session::deliver(Reports& reports, runtime::Queue& queue) {
  if (reports.fault == 0 && std::ranges::max(reports.overflows) == 0) return;
  Reports taken = std::exchange(reports, {});
  std::ranges::sort(taken.overflows);
  const std::scoped_lock lock(mutex_);
  for (const int number : taken.overflows) {
    if (number != 0) queue.report_overflow(guarded_.at(static_cast<std::size_t>(number) - 1));
  }
  if (taken.fault != 0) throw Error(ErrorCode::invalid_input, faults_.at(static_cast<std::size_t>(taken.fault) - 1));
}

}  // namespace propfan::cuda
