// Repeats a schedule as a CUDA graph. A graph bakes in addresses: when the caller's change, the nodes of our own
// kernels are patched, and only a library call that touches them makes it capture again.
#include <algorithm>
#include <utility>

#include "backends/cuda/queue.h"
#include "backends/cuda/trace_range.h"

namespace propfan::cuda {

class GraphReplay final : public runtime::Replay {
 public:
  GraphReplay(Queue& queue, const runtime::Schedule& schedule)
      : queue_(queue), context_(queue.session().gpu.context), schedule_(schedule) {}

  ~GraphReplay() override {
    const ContextScope scope(context_);
    executable_.reset();
    graph_.reset();
  }

  void run(std::span<void* const> bases) override {
    if (schedule_.empty()) return;
    const TraceRange range("propfan");
    // A capture costs many runs' launches. A decoder meets each of its shapes once for each text, and gains nothing.
    const bool is_repeated = std::exchange(queue_.last_replay_, this) == this && runs_ > 0;
    runs_ = std::min(runs_ + 1, runs_before_capture);
    const bool wants_graph = is_repeated || runs_ == runs_before_capture || executable_.get() != nullptr;
    if (!wants_graph || queue_.is_capturing() || !bring_up_to_date(bases)) {
      for (const runtime::Call& call : schedule_) run_call(call, bases);
      return;
    }
    check(driver().cuGraphLaunch(executable_.get(), queue_.stream_for_work()), "launch a graph");
  }

 private:
  /// Ends a capture or a patch, however the scope is left.
  class Recording {
   public:
    explicit Recording(Queue& queue) : queue_(queue), stream_(queue.stream_) {}
    Recording(const Recording&) = delete;
    Recording& operator=(const Recording&) = delete;
    ~Recording() {
      queue_.stream_ = stream_;
      queue_.call_ = nullptr;
      queue_.patched_ = nullptr;
    }

   private:
    Queue& queue_;
    CUstream stream_;
  };

  void run_call(const runtime::Call& call, std::span<void* const> bases) {
    const auto resolve = [&](const runtime::Address& address) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): base 0 is null, and its offsets are addresses
      return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(bases[address.base]) + address.offset);
    };
    const TraceRange range(call.node != nullptr ? to_string(call.node->op) : "call");
    addresses_.clear();
    for (const runtime::Address& address : call.inputs) addresses_.push_back(resolve(address));
    for (const runtime::Address& address : call.outputs) addresses_.push_back(resolve(address));
    const std::span<void* const> all = addresses_;
    if (call.launch) {
      call.launch->run(queue_, {all.first(call.inputs.size()), all.last(call.outputs.size()), resolve(call.workspace)});
    } else {
      queue_.copy(all[1], all[0], call.copy_bytes, runtime::Direction::within_device);
    }
  }

  /// False if launching plainly is cheaper this time.
  bool bring_up_to_date(std::span<void* const> bases) {
    if (executable_.get() != nullptr && std::ranges::equal(bases, bases_)) return true;
    if (executable_.get() != nullptr && patch(bases)) return true;
    // A capture costs more than one run's launches, so addresses that cannot be patched must first come twice in a row.
    if (executable_.get() != nullptr && !std::ranges::equal(bases, refused_)) {
      refused_.assign(bases.begin(), bases.end());
      return false;
    }
    capture(bases);
    return true;
  }

  [[nodiscard]] bool has_moved(const runtime::Call& call, std::span<void* const> bases) const {
    const auto moved = [&](const runtime::Address& address) { return bases[address.base] != bases_[address.base]; };
    return std::ranges::any_of(call.inputs, moved) || std::ranges::any_of(call.outputs, moved) || moved(call.workspace);
  }

  bool patch(std::span<void* const> bases) {
    for (std::size_t i = 0; i < schedule_.size(); ++i) {
      if (calls_[i].calls_library && has_moved(schedule_[i], bases)) return false;
    }
    // A failure half way must not leave a graph with old and new addresses.
    Owned<CUgraphExec> executable = std::move(executable_);
    const Recording recording(queue_);
    queue_.patched_ = executable.get();
    for (std::size_t i = 0; i < schedule_.size(); ++i) {
      if (!has_moved(schedule_[i], bases)) continue;
      queue_.call_ = &calls_[i];
      queue_.next_node_ = 0;
      run_call(schedule_[i], bases);
    }
    bases_.assign(bases.begin(), bases.end());
    executable_ = std::move(executable);
    return true;
  }

  void capture(std::span<void* const> bases) {
    executable_.reset();
    calls_.assign(schedule_.size(), {});
    bases_.assign(bases.begin(), bases.end());
    const Recording recording(queue_);
    queue_.stream_ = queue_.capture_stream_.get();
    check(driver().cuStreamBeginCapture(queue_.stream_, CU_STREAM_CAPTURE_MODE_RELAXED), "start a capture");
    try {
      for (std::size_t i = 0; i < schedule_.size(); ++i) {
        queue_.call_ = &calls_[i];
        run_call(schedule_[i], bases);
      }
    } catch (...) {
      driver().cuStreamEndCapture(queue_.stream_, graph_.put());
      throw;
    }
    check(driver().cuStreamEndCapture(queue_.stream_, graph_.put()), "finish a capture");
    check(driver().cuGraphInstantiate(executable_.put(), graph_.get(), 0), "instantiate a graph");
  }

  Queue& queue_;
  CUcontext context_;
  const runtime::Schedule& schedule_;
  static constexpr int runs_before_capture = 5;
  int runs_ = 0;
  std::vector<void*> addresses_;
  std::vector<void*> bases_;    // that the graph holds
  std::vector<void*> refused_;  // the last that it could not be patched to
  std::vector<CapturedCall> calls_;
  Owned<CUgraph> graph_{[](CUgraph handle) { driver().cuGraphDestroy(handle); }};
  Owned<CUgraphExec> executable_{[](CUgraphExec handle) { driver().cuGraphExecDestroy(handle); }};
};

std::unique_ptr<runtime::Replay> make_graph_replay(Queue& queue, const runtime::Schedule& schedule) {
  return std::make_unique<GraphReplay>(queue, schedule);
}

}  // namespace propfan::cuda
