// Places temporary buffers in one arena, so that those which are never alive together share memory.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/precedence.h"

namespace propfan::runtime {

struct Lifetime {
  std::size_t bytes = 0;
  std::size_t first = 0;  // the steps that use it, both included
  std::size_t last = 0;
  std::span<const std::size_t> readers = {};  // only for steps that run side by side
  std::span<const std::size_t> writers = {};  // likewise: any after `first`, which are among the readers too
  std::size_t offset = 0;                     // the result: a multiple of `memory_alignment`
};

/// Sets every offset, and returns the size of the arena. With an `order`, steps that could run side by side in it use
/// separate memory.
std::size_t place_in_arena(std::span<Lifetime> buffers, const Precedence* order = nullptr);

/// Adds to the list of each step the earlier ones that use the memory which it overwrites.
void add_reuses(std::span<const Lifetime> placed, std::span<std::vector<std::size_t>> earlier);

/// The most bytes that are alive at one step: what no placement can go below.
std::size_t peak_bytes(std::span<const Lifetime> buffers);

}  // namespace propfan::runtime
