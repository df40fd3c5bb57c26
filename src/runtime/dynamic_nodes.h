// The nodes that the runtime runs itself: ReadDims, If, Loop, Host, Deferred and Custom.
#pragma once

#include "runtime/runner.h"

namespace propfan::runtime {

/// One context's state for the dynamic node of one phase.
class DynamicNode {
 public:
  DynamicNode(const Program& program, const Phase& phase, Executor& executor);

  /// Turns `inputs`, which it releases, into `outputs`, and gives the node's symbols their values.
  void run(std::span<std::int64_t> symbols);

  std::vector<Slot> inputs;
  std::vector<Slot> outputs;

 private:
  void read_dims(std::span<std::int64_t> symbols);
  void run_host();
  void run_deferred();
  void run_custom();
  void run_loop(std::span<std::int64_t> symbols);
  void give_empty_stacks(std::size_t first, std::span<std::int64_t> symbols);
  /// Runs a graph on the inputs from `first` on, for the outputs.
  void call(Runner& runner, std::size_t first);
  void bind_outputs(std::span<std::int64_t> symbols);

  const Program& program_;
  const Phase& phase_;
  const ir::Node& node_;
  Executor& executor_;
  std::vector<std::unique_ptr<Runner>> runners_;  // by graph
  Lru<std::string, std::unique_ptr<Runner>> lowerings_;
};

}  // namespace propfan::runtime
