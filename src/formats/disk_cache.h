// Keys and values on disk, shared between the processes of one user.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>

#include "core/files.h"

namespace propfan::formats {

/// Thread-safe. It never fails: a damaged entry is a miss, and a folder that cannot be written is only read.
class DiskCache {
 public:
  /// An empty `folder` stands for the default one.
  explicit DiskCache(const std::string& folder);

  [[nodiscard]] std::optional<std::string> find(const std::string& key) const;
  void put(const std::string& key, const std::string& value);

  /// Engine files have checksums of their own. One whose weights, of `bytes`, would crowd out all else is not kept.
  [[nodiscard]] std::optional<SharedBytes> find_engine(const std::string& key) const;
  void put_engine(const std::string& key, std::size_t bytes, const std::function<void(AtomicFile&)>& write);

 private:
  void write_entry(const std::string& path, std::size_t bytes, const std::function<void(AtomicFile&)>& write);

  std::string folder_;
  std::atomic<bool> writable_ = true;
};

/// It covers the key too, so that a value under the wrong name is a miss.
std::uint64_t entry_checksum(const std::string& key, std::string_view value);

}  // namespace propfan::formats
