// Host memory for weights, arenas and results.
#pragma once

#include <cstddef>
#include <memory>

#include "propfan/allocator.h"

namespace propfan::cpu {

/// Aligned to runtime::memory_alignment, from `allocator` if there is one. Throws ErrorCode::out_of_memory.
std::shared_ptr<void> allocate_memory(std::size_t bytes, const std::shared_ptr<Allocator>& allocator);

}  // namespace propfan::cpu
