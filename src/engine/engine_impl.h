// What the copies of an Engine and its contexts share.
#pragma once

#include "compile/ranges.h"
#include "engine/strided.h"
#include "formats/tuning_store.h"
#include "propfan/engine.h"
#include "runtime/result_pool.h"
#include "runtime/step_programs.h"

namespace propfan {

struct Engine::Impl {
  /// It `owns_weights` if nothing outside it refers to the memory of the file's constants.
  Impl(formats::EngineFile file, const LoadOptions& load, bool owns_weights = false);

  [[nodiscard]] Device device() const { return options.load.device.value_or(Device{}); }
  /// The caller's allocator is a pool of its own.
  [[nodiscard]] bool pools_results() const { return target && !options.load.allocator; }
  /// Throws if the engine has no device.
  [[nodiscard]] std::shared_ptr<const runtime::Routine> runnable() const;
  /// Of a revision no older than what `runnable` has given.
  [[nodiscard]] std::shared_ptr<runtime::StepPrograms> steps() const;
  /// As it would be saved now. The constants have their content while its graph lives.
  [[nodiscard]] formats::Durable durable() const;
  /// Makes the next revision, in which these values are float32, unless no type would change. `widening` is locked.
  bool widen(const ir::Sites& sites);

  mutable runtime::WeightStore weights;
  const ir::GraphPtr graph;  // portable; later revisions have the same inputs, outputs and symbols
  const std::map<std::string, IoFormat> io;
  const std::string built_by;
  const ir::Defaults defaults;
  compile::Ranges ranges;
  formats::TuningStore store;
  runtime::BackendOptions options;
  std::unique_ptr<runtime::Target> target;  // null for Device::Kind::none
  engine::StridedRoutines strided;
  const std::shared_ptr<runtime::ResultPool> results = std::make_shared<runtime::ResultPool>();
  std::atomic<std::uint64_t> contexts = 0;  // how many were made
  std::atomic<int> revision = 0;
  std::mutex widening;

 private:
  std::vector<runtime::TunedSizes> profiles_;
  mutable std::mutex mutex_;  // for these three
  ir::GraphPtr latest_graph_;
  std::shared_ptr<const runtime::Routine> routine_;
  std::shared_ptr<runtime::StepPrograms> steps_;
};

}  // namespace propfan
