// One query's attention to a chunk of keys and values that are not packed.
#pragma once

#include "backends/cpu/simd/routines.h"

namespace propfan::cpu {

/// With heads of 64, a chunk's keys and values stay in the first cache while the heads of a group go through them.
constexpr Index chunk_keys = 64;

struct KeyChunk {
  const float* query = nullptr;
  const float* keys = nullptr;
  const float* values = nullptr;
  const float* mask = nullptr;  // may be null
  Index count = 0;              // from 1 to `chunk_keys`
  // The rows after these that are fetched into the cache meanwhile.
  Index upcoming = 0;
  Index upcoming_end = 0;
  Index key_stride = 0;
  Index value_stride = 0;
  Index mask_stride = 0;
  Index key_size = 0;
  Index value_size = 0;
  // As Attention's attributes.
  float scale = 1;
  std::optional<float> cap = {};
  std::optional<float> replacing = {};
};

/// Writes the sum of the values times their weights exp(score - largest), then the largest score, then the sum of the
/// weights. They are 0 if all scores are minus infinity.
using ChunkAttention = void (*)(const KeyChunk& chunk, float* result);

/// For the instruction set of the Routines with that many lanes.
ChunkAttention choose_chunk_attention(Index lanes);

}  // namespace propfan::cpu
