// A CUDA graph that is built node by node, with no capture of ours in the application's context.
#pragma once

#include <vector>

#include "backends/cuda/driver/gpu.h"
#include "backends/cuda/geometry.h"

namespace propfan::cuda {

/// Steps, each one of our kernels or a library's call. Before `instantiate`, putting a step appends it to `leaves`.
/// After that it gives the next step, which must do the same work, new addresses.
class CudaGraph {
 public:
  using Nodes = std::vector<CUgraphNode>;

  explicit CudaGraph(const Gpu& gpu);

  void put_kernel(CUfunction function, const Geometry& geometry, void** parameters);
  /// Makes the next kernel follow the last of which this was said, in whichever branch that lies.
  void take_turn() { takes_turn_ = true; }
  /// Copies the nodes of a graph from LibraryCapture. Throws ErrorCode::device if it cannot.
  void put_library_call(CUgraph captured);

  [[nodiscard]] std::size_t next_step() const { return next_step_; }
  void seek(std::size_t step) { next_step_ = step; }

  void instantiate();
  void launch(CUstream stream) const;

  /// What the next step follows. Each step replaces them with its own last nodes.
  Nodes leaves;

 private:
  CUgraphNode add_copy(CUgraphNode original);
  void update_copy(CUgraphNode copy, CUgraphNode original);
  void add_edge(CUgraphNode from, CUgraphNode to, CUgraphEdgeData kind);
  /// `kind` counts only after kernels.
  void follow_leaves(CUgraphNode node, CUgraphEdgeData kind);

  const Gpu& gpu_;
  std::vector<Nodes> steps_;
  std::size_t next_step_ = 0;
  bool takes_turn_ = false;
  CUgraphNode last_turn_ = nullptr;
  Owned<CUgraph> graph_{[](CUgraph handle) { driver().cuGraphDestroy(handle); }};
  Owned<CUgraphExec> executable_{[](CUgraphExec handle) { driver().cuGraphExecDestroy(handle); }};
};

}  // namespace propfan::cuda
