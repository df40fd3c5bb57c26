// The tactic for CachedAttention.
#pragma once

#include "backends/cuda/tactic.h"

namespace propfan::cuda {

/// Whether it is a CachedAttention in 16 or 32 bits, whose heads are multiples of 8 up to 256.
bool has_cached_kernel(const ir::Node& node);

void offer_cached_attention(const Site& site, Tactics& tactics);

}  // namespace propfan::cuda
