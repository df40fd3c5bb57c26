// Running a launch on another tensor than its node's.
#pragma once

#include <algorithm>
#include <array>

#include "runtime/backend.h"

namespace propfan::cuda {

/// Runs `launch` with `data` in the place of the input `index`.
inline void run_with_input(const runtime::Launch& launch, runtime::Queue& queue, runtime::Arguments arguments,
                           std::size_t index, void* data) {
  std::array<void*, 16> inputs{};
  PROPFAN_ASSERT(arguments.inputs.size() <= inputs.size());
  std::ranges::copy(arguments.inputs, inputs.begin());
  inputs.at(index) = data;
  arguments.inputs = inputs;
  launch.run(queue, arguments);
}

}  // namespace propfan::cuda
