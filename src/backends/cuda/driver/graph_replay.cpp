// Repeats a schedule as a CUDA graph. A graph bakes in addresses: when the caller's change, the calls that touch them
// are patched.
#include <algorithm>
#include <utility>

#include "backends/cuda/driver/queue.h"
#include "backends/cuda/driver/trace_range.h"
#include "core/log.h"

namespace propfan::cuda {

class GraphReplay final : public runtime::Replay {
 public:
  GraphReplay(Queue& queue, const runtime::Schedule& schedule)
      : queue_(queue), context_(queue.session().gpu.context), schedule_(schedule) {}

  ~GraphReplay() override {
    const ContextScope scope(context_);
    graph_.reset();
  }

  void run(std::span<void* const> bases) override {
    if (schedule_.empty()) return;
    const TraceRange range("propfan");
    // A graph costs many runs' launches. A decoder meets each of its shapes once for each text, and gains nothing.
    const bool is_repeated = std::exchange(queue_.last_replay_, this) == this && runs_ > 0;
    runs_ = std::min(runs_ + 1, runs_before_graph);
    const bool wants_graph = can_be_graph_ && (is_repeated || runs_ == runs_before_graph || graph_);
    if (wants_graph && !queue_.is_captured()) bring_up_to_date(bases);
    if (graph_ && !queue_.is_captured()) return graph_->launch(queue_.stream_for_work());
    for (const runtime::Call& call : schedule_) run_call(call, bases);
  }

 private:
  /// While it lives, the queue's launches go into the graph.
  class Recording {
   public:
    Recording(Queue& queue, CudaGraph& graph) : queue_(queue) { queue.graph_ = &graph; }
    Recording(const Recording&) = delete;
    Recording& operator=(const Recording&) = delete;
    ~Recording() { queue_.graph_ = nullptr; }

   private:
    Queue& queue_;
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
    call.launch->run(queue_, {all.first(call.inputs.size()), all.last(call.outputs.size()), resolve(call.workspace)});
  }

  /// Leaves no graph if that fails: the same launches still give the same results one by one.
  void bring_up_to_date(std::span<void* const> bases) {
    if (graph_ && std::ranges::equal(bases, bases_)) return;
    try {
      // A failure half way must not leave a graph with old and new addresses.
      graph_ = graph_ ? patched(std::move(graph_), bases) : built(bases);
      bases_.assign(bases.begin(), bases.end());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::device) throw;
      can_be_graph_ = false;
      if (queue_.session().has_warned_of_graphs.exchange(true)) return;
      log_at(Severity::warning, "launching kernels one by one, which is slower than a CUDA graph: {}", error.what());
    }
  }

  std::unique_ptr<CudaGraph> built(std::span<void* const> bases) {
    auto graph = std::make_unique<CudaGraph>(queue_.session().gpu);
    const Recording recording(queue_, *graph);
    first_steps_.clear();
    std::vector<CudaGraph::Nodes> ends;  // by call
    for (const runtime::Call& call : schedule_) {
      if (call.after) {
        graph->leaves.clear();
        for (const std::size_t other : *call.after) std::ranges::copy(ends[other], std::back_inserter(graph->leaves));
      }
      first_steps_.push_back(graph->next_step());
      run_call(call, bases);
      ends.push_back(graph->leaves);
    }
    graph->instantiate();
    return graph;
  }

  std::unique_ptr<CudaGraph> patched(std::unique_ptr<CudaGraph> graph, std::span<void* const> bases) {
    const auto moved = [&](const runtime::Address& address) { return bases[address.base] != bases_[address.base]; };
    const Recording recording(queue_, *graph);
    for (std::size_t i = 0; i < schedule_.size(); ++i) {
      const runtime::Call& call = schedule_[i];
      if (std::ranges::any_of(call.inputs, moved) || std::ranges::any_of(call.outputs, moved) ||
          moved(call.workspace)) {
        graph->seek(first_steps_[i]);
        run_call(call, bases);
      }
    }
    return graph;
  }

  static constexpr int runs_before_graph = 5;

  Queue& queue_;
  CUcontext context_;
  const runtime::Schedule& schedule_;
  int runs_ = 0;
  bool can_be_graph_ = true;
  std::vector<void*> addresses_;
  std::unique_ptr<CudaGraph> graph_;
  std::vector<void*> bases_;              // that the graph holds
  std::vector<std::size_t> first_steps_;  // by call
};

std::unique_ptr<runtime::Replay> make_graph_replay(Queue& queue, const runtime::Schedule& schedule) {
  return std::make_unique<GraphReplay>(queue, schedule);
}

}  // namespace propfan::cuda
