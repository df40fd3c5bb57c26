// The tactic for products of a few rows.
#pragma once

#include "backends/cuda/tactics/prepared_operands.h"

namespace propfan::cuda {

/// Whether the kernel takes this MatMul, quantised or not, if that has few rows.
bool suits_streaming(const ir::Node& node);

/// `prologue` may be null.
void offer_streaming(const Site& site, const NormPrologue* prologue, Tactics& tactics);

}  // namespace propfan::cuda
