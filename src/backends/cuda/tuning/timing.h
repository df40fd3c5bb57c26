// Makes the open choices of a program's layers by timing their tactics, and stores the verdicts.
#pragma once

#include "backends/cuda/driver/compiler_threads.h"
#include "backends/cuda/tuning/choice.h"

namespace propfan::cuda {

/// `queue` has begun, and the choices' functions have been added to `compilers`.
void time_choices(Queue& queue, CompilerThreads& compilers, std::span<Layer> layers,
                  std::span<const runtime::FurtherSize> further);

}  // namespace propfan::cuda
