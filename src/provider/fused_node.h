// One group of nodes, which ONNX Runtime runs as a single node and Propfan as an engine.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "propfan/engine.h"
#include "provider/model_writer.h"
#include "provider/settings.h"

namespace propfan::provider {

/// Any number of threads may run it at once.
class FusedNode : public OrtNodeComputeInfo {
 public:
  /// Builds the engine, unless the sizes to tune for are open: the first run then shows them.
  FusedNode(const Ort::ConstGraph& graph, const Ort::ConstNode& node, const Settings& settings);

 private:
  /// What one run has to itself.
  struct Runner {
    Context context;
    Bindings inputs = {};
    Bindings outputs = {};                   // their shapes are right for those of `inputs`,
    bool has_output_shapes = false;          // if this is set
    std::vector<TensorView*> by_place = {};  // into `inputs`, in the node's order; null for a constant
  };

  void build();
  std::unique_ptr<Runner> take_runner(const Ort::KernelContext& call);
  void compute(const Ort::KernelContext& call);
  bool run_in_place(Runner& runner, const Ort::KernelContext& call) const;
  void run_and_copy(Runner& runner, const Ort::KernelContext& call) const;

  std::vector<std::string> input_names_;  // in the node's order; empty for a constant
  std::vector<std::string> output_names_;
  Model model_;  // until the engine is built
  BuildOptions options_;
  Stream stream_;

  std::mutex mutex_;
  std::optional<Engine> engine_;
  bool has_exact_output_shapes_ = false;
  std::vector<std::unique_ptr<Runner>> idle_;
};

}  // namespace propfan::provider
