// Lets a timeout, an event or Ctrl-C stop a run while the GIL is released.
#pragma once

#include <chrono>
#include <exception>
#include <optional>

#include "gil.h"

namespace propfan::python {

class Watch {
 public:
  // `stop` is empty, or has the timeout and a function that says whether to cancel, each of which may be None.
  explicit Watch(Context& context, const nb::tuple& stop = {}) : context_(context) {
    const bool is_limited = !stop.empty() && !stop[0].is_none();
    context.set_timeout(is_limited ? std::optional(nb::cast<double>(stop[0])) : std::nullopt);
    if (!stop.empty() && !stop[1].is_none()) is_cancelled_ = stop[1];
    context.stop_when([this] { return should_stop(); });
  }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { context_.stop_when(nullptr); }

  template <class Run>
  auto over(const Run& run) {
    try {
      const WithoutGil released;
      return run();
    } catch (const Error&) {
      if (failure_) std::rethrow_exception(failure_);
      throw;
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool should_stop() {
    // Taking the GIL from a busy thread costs 5 ms.
    if (Clock::now() - last_asked_ < std::chrono::milliseconds(is_cancelled_ ? 25 : 250)) return false;
    const SafePoint safe;
    const WithGil held;
    last_asked_ = Clock::now();
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      return is_cancelled_ && nb::bool_(is_cancelled_());
    } catch (const nb::python_error&) {
      failure_ = std::current_exception();
      return true;
    }
  }

  Context& context_;
  nb::object is_cancelled_;
  Clock::time_point last_asked_ = Clock::now();
  std::exception_ptr failure_;
};

}  // namespace propfan::python
