// Times a model's main products among their neighbours, at the further sizes of a range and at those between them.
#pragma once

#include "backends/cuda/tuning/choice.h"

namespace propfan::cuda {

/// Adds samples to the verdicts of the new choices. No choice is open.
void time_between(Tuner& tuner, std::span<const Layer> layers, std::span<const runtime::FurtherSize> further);

}  // namespace propfan::cuda
