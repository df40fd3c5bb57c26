// Making a dense copy of a strided tensor without leaving the GPU.
#pragma once

#include <map>

#include "runtime/runner.h"

namespace propfan::engine {

/// An engine's programs for that, one for each element type and rank, compiled on first need. Thread-safe.
class StridedRoutines {
 public:
  std::shared_ptr<const runtime::Routine> get(DataType type, std::size_t rank, runtime::Target& target);

 private:
  std::mutex mutex_;
  std::map<std::pair<DataType, std::size_t>, std::shared_ptr<const runtime::Routine>> routines_;
};

/// One context's state for running them. The executor must be idle when it is destroyed.
class StridedCopier {
 public:
  StridedCopier(StridedRoutines& routines, runtime::Target& target, runtime::Executor& executor)
      : routines_(routines), target_(target), executor_(executor) {}

  /// Starts the copy of a view that is not empty, inside an Executor::Scope.
  std::shared_ptr<void> copy(const TensorView& view);

 private:
  StridedRoutines& routines_;
  runtime::Target& target_;
  runtime::Executor& executor_;
  std::map<std::pair<DataType, std::size_t>, std::unique_ptr<runtime::Runner>> runners_;
};

}  // namespace propfan::engine
