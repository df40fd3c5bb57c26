// The cache that an engine's options name: the caller's own, else the folder.
#pragma once

#include "formats/disk_cache.h"
#include "formats/engine_file.h"
#include "propfan/cache.h"

namespace propfan::formats {

/// Thread-safe. It never fails: a damaged entry is a miss.
class CheckedCache {
 public:
  explicit CheckedCache(const LoadOptions& options) : custom_(options.custom_cache), disk_(options.cache_dir) {}

  [[nodiscard]] std::optional<std::string> find(const std::string& key) const;
  void put(const std::string& key, const std::string& value);

  [[nodiscard]] std::optional<Durable> find_engine(const std::string& key) const;
  void put_engine(const std::string& key, const Durable& durable);

 private:
  std::shared_ptr<Cache> custom_;
  DiskCache disk_;
};

}  // namespace propfan::formats
