// Hashes for checksums, cache keys and tables.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace propfan {

/// XXH3, 64 bits. Engine files store it, so it never changes.
std::uint64_t hash_bytes(std::span<const std::byte> bytes, std::uint64_t seed = 0);
inline std::uint64_t hash_text(std::string_view text) { return hash_bytes(std::as_bytes(std::span(text))); }

/// XXH3, 128 bits, as 32 hexadecimal digits: wide enough to stand for its content in a cache.
std::string digest(std::string_view content);

constexpr std::uint64_t hash_combine(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
  return hash ^ (hash >> 29U);
}

}  // namespace propfan
