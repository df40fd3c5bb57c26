// Hashes, through xxHash.
#include "core/hash.h"

#include <xxhash.h>

#include "core/error.h"

namespace propfan {

std::uint64_t hash_bytes(std::span<const std::byte> bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string digest(std::string_view content) {
  const XXH128_hash_t hash = XXH3_128bits(content.data(), content.size());
  return text("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace propfan
