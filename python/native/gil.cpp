// Counts the threads that are inside the library, and holds them back during a fork and after the exit.
#include "gil.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

namespace propfan::python {
namespace {

// A thread that stays inside for longer may be waiting for the very thread that forks or exits.
constexpr std::chrono::seconds longest_wait_to_fork{30};
constexpr std::chrono::seconds longest_wait_to_exit{5};

class Gate {
 public:
  // Never call it with the GIL and `waits`.
  void enter(bool waits = true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !waits || closers_ == 0; });
    ++inside_;
  }

  void leave() {
    const std::scoped_lock lock(mutex_);
    if (--inside_ == 0 && closers_ > 0) changed_.notify_all();
  }

  void close(std::chrono::seconds patience) {
    std::unique_lock lock(mutex_);
    ++closers_;
    changed_.wait_for(lock, patience, [&] { return inside_ == 0; });
  }

  void open() {
    const std::scoped_lock lock(mutex_);
    --closers_;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int inside_ = 0;
  int closers_ = 0;
};

// Never destroyed, since daemon threads outlive static objects. A child has a new one.
Gate*& gate() {
  static Gate* instance = new Gate;
  return instance;
}

thread_local int depth = 0;  // of this thread's WithoutGils since its last SafePoint
std::atomic<std::thread::id> exiting_thread;

[[noreturn]] void sleep_for_good() {
  if (std::exchange(depth, 0) > 0) gate()->leave();
  while (true) ::pause();
}

void sleep_if_interpreter_ends() {
  if (Py_IsInitialized() == 0 && exiting_thread.load() != std::this_thread::get_id()) sleep_for_good();
}

// The interpreter can start to end while `take` waits for the GIL. It then ends the thread by unwinding.
template <class Take>
void take_gil(const Take& take) {
  sleep_if_interpreter_ends();
  try {
    take();
  } catch (...) {
    sleep_for_good();
  }
}

void before_fork() {
  // Those inside may need the GIL to get out.
  PyThreadState* const state = PyEval_SaveThread();
  if (depth > 0) gate()->leave();
  gate()->close(longest_wait_to_fork);
  take_gil([&] { PyEval_RestoreThread(state); });
}

void after_fork(bool in_child) {
  if (in_child) {
    gate() = new Gate;
  } else {
    gate()->open();
  }
  if (depth > 0) gate()->enter(false);
}

}  // namespace

WithoutGil::WithoutGil() : state_(PyEval_SaveThread()) {
  if (depth++ == 0) gate()->enter();
}

WithoutGil::~WithoutGil() {
  if (--depth == 0) gate()->leave();
  take_gil([&] { PyEval_RestoreThread(state_); });
}

WithGil::WithGil() {
  take_gil([&] { state_ = PyGILState_Ensure(); });
}

WithGil::~WithGil() {
  sleep_if_interpreter_ends();  // the callback's Python code was being unwound
  PyGILState_Release(state_);
}

SafePoint::SafePoint() : depth_(std::exchange(depth, 0)) {
  if (depth_ > 0) gate()->leave();
}

SafePoint::~SafePoint() {
  if (depth_ > 0) gate()->enter();
  depth = depth_;
}

void register_fork_and_exit_hooks() {
  // Later hooks run first. A logger may need the lock that this module's hook takes.
  nb::module_::import_("logging");
  nb::module_::import_("os").attr("register_at_fork")(
      nb::arg("before") = nb::cpp_function(before_fork),
      nb::arg("after_in_parent") = nb::cpp_function([] { after_fork(false); }),
      nb::arg("after_in_child") = nb::cpp_function([] { after_fork(true); }));
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([] { exiting_thread = std::this_thread::get_id(); }));
  // This runs when Python is gone, and before the destructors of static objects.
  Py_AtExit([] { gate()->close(longest_wait_to_exit); });
}

}  // namespace propfan::python
