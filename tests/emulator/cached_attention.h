// A CachedAttention on the host: the code that the GPU's kernel has for its new rows, and plain loops for the rest.
#pragma once

#include "backends/cuda/tactic.h"

namespace propfan::emulator {

/// For a CachedAttention, or a region around one.
std::unique_ptr<runtime::Kernel> make_cached_attention(cuda::Session& session, const ir::Node& node);

}  // namespace propfan::emulator
