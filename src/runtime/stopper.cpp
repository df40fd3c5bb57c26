// The clock and the errors of a Stopper.
#include "runtime/stopper.h"

#include <chrono>

#include "core/error.h"

namespace propfan::runtime {
namespace {

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void Stopper::restart() {
  watching_ = timeout || should_stop;
  if (timeout) deadline_ = seconds_now() + *timeout;
}

void Stopper::check_conditions() const {
  if (should_stop && should_stop()) fail(ErrorCode::cancelled, "the run was cancelled");
  if (timeout && seconds_now() >= deadline_) {
    fail(ErrorCode::timed_out, "the run was stopped at its time limit of {} s", *timeout);
  }
}

}  // namespace propfan::runtime
