// Engines that also give out values from inside the model.
#pragma once

#include "core/files.h"
#include "formats/engine_file.h"
#include "propfan/engine.h"

namespace propfan::quantisation {

/// A model as `Engine::build` takes it.
struct ModelSource {
  ModelSource(const std::string& path, const BuildOptions& options);
  ModelSource(std::span<const std::byte> bytes, const BuildOptions& options);

  /// Does not use the cache of engines, since the caller changes the graph.
  [[nodiscard]] formats::Durable build(BuildOptions options) const;

  SharedBytes content;
  std::string folder;  // of its external data
  std::string label;
};

/// The same options for FP32.
BuildOptions in_fp32(BuildOptions options);

class TappedEngine {
 public:
  /// `taps` are floating-point tensors of the durable's graph, which is changed.
  TappedEngine(const formats::Durable& durable, const ir::Exprs& taps, LoadOptions options);

  [[nodiscard]] Device device() const { return engine_.device(); }

  /// The taps' values, on the host and in their own types.
  std::vector<Tensor> run(const std::map<std::string, Value>& inputs);

 private:
  std::size_t first_tap_;
  Engine engine_;
  Context context_;
};

}  // namespace propfan::quantisation
