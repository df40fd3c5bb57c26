// Keys and values on disk, shared between processes.
#pragma once

#include <atomic>
#include <optional>
#include <string>

namespace propfan::formats {

/// Thread-safe. It never fails: a damaged entry is a miss, and a folder that cannot be written is only read.
class DiskCache {
 public:
  /// An empty `folder` stands for the default one.
  explicit DiskCache(const std::string& folder);

  [[nodiscard]] std::optional<std::string> find(const std::string& key) const;
  void put(const std::string& key, const std::string& value);

 private:
  std::string folder_;
  std::atomic<bool> writable_ = true;
};

}  // namespace propfan::formats
