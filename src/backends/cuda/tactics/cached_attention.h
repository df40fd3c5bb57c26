// The tactic for CachedAttention.
#pragma once

#include "backends/cuda/tactic.h"

namespace propfan::cuda {

/// Offers nothing for heads above 256 or that are no multiple of 8, nor for float64.
void offer_cached_attention(const Site& site, Tactics& tactics);

}  // namespace propfan::cuda
