// Workers with a mailbox each. A caller posts its job to the empty ones, works on it too, and takes it back from any
// worker that has not started by the end, so it never waits for a thread that the system has not scheduled.
#include "backends/cpu/thread_pool.h"

#include <hwy/cache_control.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#include "backends/cpu/float_mode.h"
#include "backends/cpu/machine.h"

namespace propfan::cpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::microseconds spin_within_run{2000};
constexpr std::chrono::microseconds spin_after_run{50};  // about what it costs to wake a thread

/// One slot's tasks, on a cache line of their own. Its owner takes them from the front and helpers from the back, so
/// that each runs neighbouring tasks.
struct alignas(64) Share {
  std::int64_t begin;
  std::int64_t end;
  std::int64_t left;  // these two are accessed atomically
  std::int64_t stolen;
};

class Job {
 public:
  Job(int slots, std::int64_t count, TaskFunction function, const void* context)
      : function_(function), context_(context), slots_(slots) {
    for (int slot = 0; slot < slots; ++slot) {
      const std::int64_t begin = count * slot / slots;
      const std::int64_t end = count * (slot + 1) / slots;
      shares_[slot] = {begin, end, end - begin, 0};
    }
  }

  void work(int slot) noexcept {
    try {
      for (std::int64_t task = shares_[slot].begin; claim(shares_[slot]); ++task) function_(context_, task, slot);
      for (int step = 1; step < slots_; ++step) {
        Share& other = shares_[(slot + step) % slots_];
        while (claim(other)) function_(context_, other.end - 1 - std::atomic_ref(other.stolen).fetch_add(1), slot);
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

  std::atomic<int> finished_workers = 0;
  const bool keeps_denormals = FloatMode::keeps_denormals();

 private:
  static bool claim(Share& share) {
    const std::atomic_ref left(share.left);
    return left.load(std::memory_order_relaxed) > 0 && left.fetch_sub(1, std::memory_order_relaxed) > 0;
  }

  TaskFunction function_;
  const void* context_;
  int slots_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
  std::array<Share, max_threads> shares_;
};

/// What a worker sees: a job and the slot to take in it.
struct Posting {
  Job* job;
  int slot;
};

struct alignas(64) Worker {
  std::atomic<Posting*> mailbox = nullptr;
  std::atomic<int> asleep = 0;
};

class Pool {
 public:
  /// Never destroyed: its threads sleep until the process ends. A forked child has none of them, and starts afresh.
  static Pool& get() {
    Pool* pool = instance_.load(std::memory_order_acquire);
    if (pool != nullptr) return *pool;
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { instance_ = nullptr; });
    auto* fresh = new Pool;
    if (instance_.compare_exchange_strong(pool, fresh)) return *fresh;
    delete fresh;
    return *pool;
  }

  void run(int threads, std::int64_t count, TaskFunction function, const void* context) {
    const int usable = std::min(std::max(threads, cpus_) - std::max(open_runs.load() - 1, 0), threads);
    const int slots = static_cast<int>(std::clamp<std::int64_t>(usable, 1, count));
    const int workers = start_workers(slots - 1);

    Job job(slots, count, function, context);
    std::array<Posting, max_threads> postings;
    std::array<Worker*, max_threads> helpers;
    int posted = 0;
    for (int index = 0; index < workers && posted + 1 < slots; ++index) {
      Worker& worker = workers_[index];
      postings[posted] = {&job, posted + 1};
      Posting* empty = nullptr;
      if (!worker.mailbox.compare_exchange_strong(empty, &postings[posted])) continue;
      helpers[posted++] = &worker;
      if (worker.asleep.load() != 0 && worker.asleep.exchange(0) != 0) worker.asleep.notify_one();
    }
    // Other callers hold some workers though CPUs are free: have more of them next time.
    if (posted + 1 < slots) start_workers(std::min(workers + slots - 1 - posted, cpus_ - 1));

    job.work(0);

    int started = posted;
    for (int index = 0; index < posted && job.finished_workers.load() < started; ++index) {
      Posting* unread = &postings[index];
      std::atomic<Posting*>& mailbox = helpers[index]->mailbox;
      if (mailbox.load() == unread && mailbox.compare_exchange_strong(unread, nullptr)) --started;
    }
    for (int spins = 0; job.finished_workers.load(std::memory_order_acquire) < started; ++spins) {
      spins < 2000 ? hwy::Pause() : std::this_thread::yield();
    }
    job.rethrow();
  }

  std::atomic<int> open_runs = 0;

 private:
  /// Returns how many there are. If the system refuses a thread, the others do its work.
  int start_workers(int wanted) {
    wanted = std::min(wanted, max_threads - 1);
    if (const int count = count_.load(); count >= wanted || refused_.load()) return count;
    const std::lock_guard lock(mutex_);
    sigset_t all;
    sigset_t saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);  // signals are for the program's own threads
    try {
      for (; count_ < wanted; ++count_) std::thread(&Pool::serve, this, std::ref(workers_[count_])).detach();
    } catch (const std::system_error&) {
      refused_ = true;
    }
    pthread_sigmask(SIG_SETMASK, &saved, nullptr);
    return count_;
  }

  void serve(Worker& worker) {
    pthread_setname_np(pthread_self(), "propfan");
    adopt_process_affinity();
    Posting busy{};
    while (true) {
      Posting* posting = await(worker);
      if (!worker.mailbox.compare_exchange_strong(posting, &busy)) continue;
      Job& job = *posting->job;
      const FloatMode mode(job.keeps_denormals);
      job.work(posting->slot);
      worker.mailbox.store(nullptr, std::memory_order_release);
      job.finished_workers.fetch_add(1, std::memory_order_release);  // the job may be gone after this
    }
  }

  Posting* await(Worker& worker) const {
    for (auto start = Clock::now();;) {
      for (int spins = 0; spins < 64; ++spins) {
        if (Posting* posting = worker.mailbox.load(std::memory_order_acquire)) return posting;
        hwy::Pause();
      }
      const auto waited = Clock::now() - start;
      if (waited < spin_after_run) continue;
      if (waited < spin_within_run && open_runs.load() == 1) {
        std::this_thread::yield();  // the caller may be waiting for this CPU
        continue;
      }
      worker.asleep = 1;
      if (worker.mailbox.load() == nullptr) worker.asleep.wait(1);
      worker.asleep = 0;
      start = Clock::now();
    }
  }

  static inline std::atomic<Pool*> instance_ = nullptr;
  int cpus_ = usable_cpus();
  std::mutex mutex_;
  std::atomic<int> count_ = 0;
  std::atomic<bool> refused_ = false;
  std::array<Worker, max_threads> workers_;
};

}  // namespace

RunScope::RunScope() : open_runs_(Pool::get().open_runs) { ++open_runs_; }

RunScope::~RunScope() { --open_runs_; }

void run_tasks(int threads, std::int64_t count, TaskFunction function, const void* context) {
  const FloatMode mode;
  if (threads > 1 && count > 1) return Pool::get().run(std::min(threads, max_threads), count, function, context);
  for (std::int64_t task = 0; task < count; ++task) function(context, task, 0);
}

}  // namespace propfan::cpu
