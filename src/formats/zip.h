// ZIP archives in memory; an .npz is one of .npy files.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace propfan::formats {

struct ZipEntry {
  std::string name;
  std::string content;
};

bool is_zip(std::span<const std::byte> bytes);

/// Throws ErrorCode::invalid_input.
std::vector<ZipEntry> parse_zip(std::span<const std::byte> bytes);

/// Uncompressed, and the same bytes for the same entries.
std::string serialize_zip(const std::vector<ZipEntry>& entries);

}  // namespace propfan::formats
