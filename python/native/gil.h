// Releasing and taking the GIL in ways that let the process fork and exit while other threads use the library.
//
// A thread is *inside* while it runs the library's code without the GIL, and so may hold the library's locks and use
// its static objects. `os.fork` and the interpreter's exit wait until no other thread is.
#pragma once

#include "bindings.h"

namespace propfan::python {

// In place of nb::gil_scoped_release.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

// In place of nb::gil_scoped_acquire. A daemon thread that wants the GIL once the interpreter is ending sleeps for
// good: Python would unwind its stack, which aborts the process at the first destructor.
class WithGil {
 public:
  WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil();

 private:
  PyGILState_STATE state_ = PyGILState_LOCKED;
};

// Around a callback for which the library holds no lock that a child needs: a fork need not wait for the call's end.
// It must outlive the callback's WithGil.
class SafePoint {
 public:
  SafePoint();
  SafePoint(const SafePoint&) = delete;
  SafePoint& operator=(const SafePoint&) = delete;
  ~SafePoint();

 private:
  int depth_;
};

void register_fork_and_exit_hooks();

}  // namespace propfan::python
