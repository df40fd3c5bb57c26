// One context's stream, and the only place where our kernels are launched.
#pragma once

#include <array>
#include <optional>

#include "backends/cuda/session.h"

namespace propfan::cuda {

struct Geometry {
  std::array<unsigned, 3> grid = {1, 1, 1};
  unsigned threads = 256;
  unsigned shared_bytes = 0;
  unsigned cluster = 1;   // blocks along x
  bool together = false;  // all blocks run at once, so they may wait for each other
};

/// The kernel nodes that one Call became in a CUDA graph.
struct CapturedCall {
  std::vector<CUgraphNode> nodes;
  bool calls_library = false;
};

class Queue final : public runtime::Queue {
 public:
  explicit Queue(Session& session);
  ~Queue() override;

  /// Launches reach their queue through the runtime's interface.
  static Queue& of(runtime::Queue& queue) { return static_cast<Queue&>(queue); }

  void begin(std::optional<Stream> stream) override;
  void end() noexcept override;
  std::unique_ptr<runtime::Replay> prepare(const runtime::Schedule& schedule) override;
  void copy(void* to, const void* from, std::size_t bytes, runtime::Direction direction) override;
  void synchronize() override;
  void set_random_key(std::uint64_t key) override;
  double time(const std::function<void()>& enqueue) override;
  Stream custom_stream() override { return {library_stream()}; }

  /// The kernel must call `await_predecessor` before it touches anything but constants.
  void launch(const Function& function, const Geometry& geometry, void** parameters);
  /// The stream for a library call, whose addresses in a graph cannot be patched.
  CUstream library_stream();

  [[nodiscard]] Session& session() const { return session_; }
  /// Where kernels write the number of a fault.
  [[nodiscard]] int* error_word() const { return static_cast<int*>(error_word_.get()); }
  /// Where kernels read the run's key.
  [[nodiscard]] void* random_key_address() const { return random_key_.get(); }

  Shared cudnn;

 private:
  friend class GraphReplay;
  [[nodiscard]] bool is_capturing() const noexcept;
  CUstream stream_for_work();

  Session& session_;
  std::optional<ContextScope> scope_;
  Owned<CUstream> own_stream_;
  Owned<CUstream> capture_stream_;
  Owned<CUevent> finished_;  // marks the work of earlier calls
  Owned<void*> error_word_;
  std::shared_ptr<void> random_key_;
  CUstream stream_ = nullptr;
  bool has_unmarked_work_ = false;
  const runtime::Replay* last_replay_ = nullptr;  // only ever compared

  // While a graph is captured or patched: the call in hand, and for patching the graph and the next of its nodes.
  CapturedCall* call_ = nullptr;
  CUgraphExec patched_ = nullptr;
  std::size_t next_node_ = 0;
};

/// Launches plainly at first, and through a CUDA graph once the schedule has run twice in a row, or often.
std::unique_ptr<runtime::Replay> make_graph_replay(Queue& queue, const runtime::Schedule& schedule);

}  // namespace propfan::cuda
